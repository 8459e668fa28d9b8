//! The random bits of stochastic rounding: Philox4x32-10 (Salmon et al., 2011).

const PHILOX_MULTIPLIERS: [u32; 2] = [0xD251_1F53, 0xCD9E_8D57];
const PHILOX_KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];

#[inline(always)]
const fn philox(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    let mut round = 0;
    while round < 10 {
        let first = counter[0] as u64 * PHILOX_MULTIPLIERS[0] as u64;
        let second = counter[2] as u64 * PHILOX_MULTIPLIERS[1] as u64;
        counter = [
            (second >> 32) as u32 ^ counter[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ counter[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(PHILOX_KEY_STEPS[0]), key[1].wrapping_add(PHILOX_KEY_STEPS[1])];
        round += 1;
    }
    counter
}

/// The Philox block that serves the eight positions from `8 * group` on, low halves first.
#[inline(always)]
pub(crate) const fn noise_group(seed: u64, group: u64) -> [u32; 4] {
    philox([group as u32, (group >> 32) as u32, 0, 0], [seed as u32, (seed >> 32) as u32])
}

/// The 16 bits at a position of a seed's sequence.
pub(crate) const fn noise(seed: u64, position: u64) -> u16 {
    let (words, half) = (noise_group(seed, position / 8), position as usize % 8);
    (words[half / 2] >> (half % 2 * 16)) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_published_answers() {
        assert_eq!(philox([0; 4], [0; 2]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(philox([u32::MAX; 4], [u32::MAX; 2]), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
        assert_eq!([0, 1, 7].map(|position| noise(0, position)), [0xe8d5, 0x6627, 0x9b00]);
    }
}
