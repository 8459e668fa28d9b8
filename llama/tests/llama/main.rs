//! The program on folders of random weights. `scripts/check-llama` compares it with transformers.

mod folder;

use folder::Folder;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

const FORMATS: [&str; 4] = ["", "--weights fp8", "--weights nvfp4", "--activations bf16"];

/// Says why, past the harness's capture.
fn skip(why: &str) {
    std::io::stderr().write_all(format!("skipped: {}\n", why.trim_end()).as_bytes()).unwrap();
}

/// The line about the GPU, unless `CASTIRON_DEVICES` leaves CUDA out or, if that is not set, there is none.
fn gpu(folder: &Folder) -> Option<String> {
    let found = match std::env::var("CASTIRON_DEVICES") {
        Ok(names) if names.contains("cuda") => Ok(folder.run("--device cuda", &[]).unwrap()),
        Ok(_) => Err("CASTIRON_DEVICES leaves CUDA out".into()),
        Err(_) => folder.run("--device cuda", &[]),
    };
    found.map(|mut lines| lines.remove(1)).inspect_err(|why| skip(why)).ok()
}

#[test]
fn it_prints_the_tokens_their_speed_and_the_hash() {
    let folder = Folder::tiny();
    let [tokens, speed, hash] = folder.run("--tokens 7", &[]).unwrap().try_into().unwrap();
    let tokens: Vec<u32> = serde_json::from_str(&tokens).unwrap();
    assert_eq!((&tokens[..3], tokens.len()), (&[0, 1, 2][..], 10));
    assert!(speed.split_once(" tokens/s on cpu").unwrap().0.parse::<f64>().unwrap() > 0.0);
    assert_eq!(hash.strip_prefix("logits ").unwrap().len(), 64);
    assert_ne!(hash, folder.hash("--tokens 6"));
}

#[test]
fn the_hash_depends_on_the_format_and_not_on_threads_or_instructions() {
    let folder = Folder::tiny();
    let hashes = FORMATS.map(|format| {
        let arguments = format!("--tokens 35 {format}");
        let hash = |settings| folder.run(&arguments, settings).unwrap().pop().unwrap();
        let alone = hash(&[("RAYON_NUM_THREADS", "1")]);
        assert_eq!(alone, hash(&[("RAYON_NUM_THREADS", "3"), ("CASTIRON_TUNE", "cpu_parallel_from=4096")]), "{format}");
        assert_eq!(alone, hash(&[("CASTIRON_SIMD", "portable")]), "{format}");
        alone
    });
    assert_eq!(BTreeSet::from(hashes).len(), FORMATS.len());
}

/// In the first 32 steps the CPU attends to 32 positions, and the graph to all 64.
#[test]
fn cuda_gives_the_hash_of_the_cpu() {
    let folder = Folder::tiny();
    if gpu(&folder).is_some() {
        for arguments in FORMATS.into_iter().chain(["--tokens 35", "--dependent-launch"]) {
            assert_eq!(folder.hash(&format!("--device cuda {arguments}")), folder.hash(arguments), "{arguments}");
        }
    }
}

#[test]
fn a_step_is_one_replay_of_a_graph() {
    let folder = Folder::tiny();
    if !gpu(&folder).is_some_and(|line| line.contains("simulated")) {
        return skip("only the simulator can fail a chosen call");
    }
    // Three tokens of the prompt and four new ones take six steps.
    let survives = |call| folder.run("--device cuda", &[("CUDASIM_FAIL", call)]).is_ok();
    assert_eq!([survives("cuGraphLaunch:6"), survives("cuGraphLaunch:7")], [false, true]);
    // A step has more than 20 kernels, so launching those of a second would reach this.
    assert_eq!([survives("cuLaunchKernel:20"), survives("cuLaunchKernel:40")], [false, true]);
}

/// For a real GPU, whose speed it prints.
#[test]
#[ignore = "writes and runs 163 million weights"]
fn a_model_of_real_size_has_one_hash() {
    let folder = Folder::random(json!({
        "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64,
    }));
    for arguments in FORMATS.into_iter().chain(["--dependent-launch"]) {
        let [cpu, cuda] =
            ["cpu", "cuda"].map(|on| folder.run(&format!("--tokens 62 --device {on} {arguments}"), &[]).unwrap());
        println!("with [{arguments}]\n  {}\n  {}", cpu[1], cuda[1]);
        assert_eq!(cpu[2], cuda[2], "{arguments}");
    }
}

#[test]
fn how_a_folder_is_saved_changes_nothing() {
    let folder = Folder::tiny();
    let expected = folder.hash("");

    let shard = |name: &str| if name.contains("mlp") { "one.safetensors" } else { "two.safetensors" };
    let weight_map: BTreeMap<_, _> = folder.tensors.keys().map(|name| (name, shard(name))).collect();
    weight_map.values().for_each(|file| folder.write_tensors(file, |name| shard(name) == *file));
    folder.write("model.safetensors.index.json", format!("\u{feff}{}", json!({"weight_map": weight_map})));
    std::fs::remove_file(folder.path("model.safetensors")).unwrap();
    assert_eq!(folder.hash(""), expected);

    folder.write("config.json", format!("\u{feff}{:#}\n", folder.config).replace('\n', "\r\n"));
    let mut tokenizer: Value = serde_json::from_slice(&std::fs::read(folder.path("tokenizer.json")).unwrap()).unwrap();
    tokenizer["truncation"] = json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
    folder.write("tokenizer.json", format!("\u{feff}{tokenizer}"));
    assert_eq!(folder.hash(""), expected);

    let folder = folder.changed(|folder| {
        (folder.config["rope_scaling"], folder.config["rope_theta"], folder.config["mlp_bias"]) =
            (Value::Null, 10000.into(), Value::Null);
        folder.tensors.insert("model.layers.0.self_attn.rotary_emb.inv_freq".into(), (vec![16], vec![0; 32]));
    });
    assert_eq!(folder.hash(""), expected);
}

#[test]
fn rope_is_read_from_the_keys_of_any_version() {
    let with = |keys: Value| {
        Folder::tiny()
            .changed(|folder| folder.config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone()))
            .hash("")
    };
    let new = with(json!({"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}));
    assert_eq!(new, with(json!({"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 4}})));
    assert_ne!(new, with(json!({"rope_theta": 500})));
    assert_ne!(new, with(json!({"rope_scaling": {"type": "linear", "factor": 4}})));
}

#[test]
fn either_or_both_of_two_tied_tables_may_be_stored() {
    let names = ["model.embed_tokens.weight", "lm_head.weight"];
    let hashes = [&names[..0], &names[..1], &names[1..]].map(|left_out| {
        let tie = |folder: &mut Folder| {
            folder.config["tie_word_embeddings"] = true.into();
            folder.tensors.insert(names[1].into(), folder.tensors[names[0]].clone());
            folder.tensors.retain(|name, _| !left_out.contains(&name.as_str()));
        };
        Folder::tiny().changed(tie).hash("")
    });
    assert_eq!(BTreeSet::from(hashes).len(), 1);
}

#[test]
fn a_configuration_that_it_cannot_run_is_named() {
    let cases = [
        ("model_type", json!("gemma"), "\"gemma\""),
        ("hidden_act", json!("gelu"), "\"gelu\""),
        ("hidden_size", Value::Null, "`hidden_size` is missing"),
        ("hidden_size", json!("96"), "`hidden_size`: invalid type"),
        ("num_attention_heads", json!(0), "`num_attention_heads`: invalid value"),
        ("num_key_value_heads", json!(3), "does not divide the 4 heads"),
        ("head_dim", json!(31), "`head_dim` is 31"),
        ("head_dim", Value::Null, "q_proj.weight has shape [128, 96], but config.json makes it [96, 96]"),
        ("num_hidden_layers", json!(1), "the weights have layers.1."),
        ("num_hidden_layers", json!(3), "the weights lack layers.2."),
        ("attention_bias", json!(true), "lack layers.0.self_attn.q_proj.bias"),
        ("vocab_size", json!(2), "has token 2, but `vocab_size` is 2"),
        ("max_position_embeddings", json!(6), "`max_position_embeddings` of 6"),
        ("rope_scaling", json!({"rope_type": "yarn", "factor": 2}), "\"yarn\""),
        ("rope_scaling", json!({"rope_type": "linear"}), "`factor` is missing"),
        ("rope_parameters", json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor` is 0.5"),
        ("quantization_config", json!({"quant_method": "fp8"}), "--weights"),
        ("rms_norm_eps", json!(-1e9), "step 1 are not finite"),
    ];
    for (key, value, words) in cases {
        Folder::tiny().changed(|folder| folder.config[key] = value).assert_refused("", &[words]);
    }
    let windowed = |folder: &mut Folder| {
        (folder.config["model_type"], folder.config["sliding_window"]) = ("mistral".into(), 8.into())
    };
    Folder::tiny().changed(windowed).assert_refused("--tokens 6", &["`sliding_window` of 8"]);
}

#[test]
fn bad_files_and_arguments_are_named() {
    let folder = Folder::tiny();
    folder.assert_refused("--tokens 0", &["--tokens", "\"0\""]);
    folder.assert_refused("--tokens 18446744073709551615", &["max_position_embeddings"]);
    folder.assert_refused("--weights int3", &["nvfp4", "int3"]);
    folder.assert_refused("--activations f64", &["bf16", "f64"]);
    folder.assert_refused("--device tpu", &["tpu"]);
    folder.assert_refused("--prompt=", &["no tokens"]);
    folder.assert_refused("--sample", &["--sample", "usage:"]);

    let folder = folder.changed(|folder| _ = folder.tensors.insert("q_norm\x1b[2J".into(), (vec![1], vec![0; 2])));
    folder.assert_refused("", &["the weights have q_norm\\u{1b}[2J"]);
    folder.write("model.safetensors", &std::fs::read(folder.path("model.safetensors")).unwrap()[..9999]);
    folder.assert_refused("", &["model.safetensors", "incomplete"]);
    folder.write("model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    folder.assert_refused("", &["model.safetensors", "git lfs pull"]);
    std::fs::remove_file(folder.path("model.safetensors")).unwrap();
    folder.assert_refused("", &["neither model.safetensors nor"]);
    folder.write("config.json", b"\xff\xfe{\0}\0");
    folder.assert_refused("", &["config.json", "UTF-8"]);
    folder.write("config.json", "{\n,");
    folder.assert_refused("", &["config.json", "line 2"]);
}
