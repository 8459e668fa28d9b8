//! What the Rust API says about the header is so.

use crate::checks::{Setting, pairs, plans};
use crate::host::Host;
use castiron::cuda::{CASTER_HEADER, Route, route};
use castiron::{DType, Mode};
use std::{fs, path::Path};

#[test]
fn rust_and_the_header_name_the_same_routes() {
    use Route::{Copy, Direct, Integer, Table, ThroughF32, Wide};
    let arches_and_isas = [(70, 0), (75, 75), (80, 80), (86, 80), (89, 89), (90, 90), (100, 100), (120, 100)];
    let mut plans = plans(&Host, &arches_and_isas.map(|(_, isa)| isa)).into_iter();
    for (arch, _) in arches_and_isas {
        for (from, to) in pairs() {
            for (setting, plan) in Setting::all().zip(&mut plans) {
                let in_header = [Copy, Direct, Integer, ThroughF32, Wide, Table][plan as usize & 0xff];
                // The header has no route for stochastic rounding: the plan is that of `Round::Up`.
                let is_noisy = setting.is_stochastic() && plan >> 8 & 0xff == 5;
                let in_header = match in_header {
                    Direct | Table if is_noisy && from.bits() >= 32 && from != DType::F32 => Wide,
                    Direct | Table if is_noisy => ThroughF32,
                    other => other,
                };
                assert_eq!(route(from, to, setting.mode(0), arch), in_header, "{from} to {to}, {setting:?}, sm_{arch}");
            }
        }
    }
}

#[test]
fn pairs_turn_direct_on_the_architecture_that_brought_their_instruction() {
    use DType::{BF16, F4E2M1, F8E4M3, F8E5M2, F16, F32, F64, I8, U8};
    let firsts = [
        (75, &[(F32, F16), (F16, F32), (BF16, F32), (F64, F16), (F32, I8), (U8, F32), (F8E5M2, F16)][..]),
        (80, &[(F32, BF16)]),
        (89, &[(F32, F8E4M3), (F32, F8E5M2), (F16, F8E4M3), (F16, F8E5M2), (F8E4M3, F16)]),
        (90, &[(F16, BF16), (BF16, F16), (F64, BF16)]),
        (100, &[(F32, F4E2M1)]),
    ];
    for (first, pairs) in firsts {
        for (&(from, to), arch) in pairs.iter().flat_map(|pair| [75, 80, 89, 90, 100].map(|arch| (pair, arch))) {
            assert_eq!(route(from, to, Mode::new(), arch) == Route::Direct, arch >= first, "{from} to {to}, sm_{arch}");
        }
    }
}

#[test]
fn the_string_is_the_header_with_its_parts_in_place() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels/castiron");
    let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap();
    let in_place = |line: &str| match line.strip_prefix("#include ") {
        Some(name) => read(name.trim_matches('"')),
        None => format!("{line}\n"),
    };
    let joined: String = read("caster.cuh").lines().filter(|line| line.starts_with('#')).map(in_place).collect();
    assert!(joined == CASTER_HEADER, "caster.cuh and CASTER_HEADER list different parts");
    assert!(!CASTER_HEADER.contains("#include"));
}
