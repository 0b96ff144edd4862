//! The flags of the `cuda` backend, and how GPUs decide the number of shards.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;

use crate::harness::{Setup, assert_has, variable};

const SETTINGS: [(&str, &str); 6] = [
    ("--backend", "cuda"),
    ("--cuda-memory-fraction", "0.85"),
    ("--cuda-graphs", "1,2,48"),
    ("--kv-cache-dtype", "fp8_e4m3fn"),
    ("--matrix-kernel", "exllamav2"),
    ("--attention-kernel", "flash-attn"),
];

#[test]
fn flags_and_variables_reach_the_shard_as_flags() {
    let flags = SETTINGS.map(|(flag, value)| format!("{flag} {value}"));
    let mut by_variables = Setup::new("");
    for (flag, value) in SETTINGS {
        by_variables = by_variables.env(&variable(flag), value);
    }
    for setup in [Setup::new(&flags.join(" ")), by_variables] {
        let launch = setup.serve();
        let shard = launch.child("shard");
        for (flag, value) in SETTINGS {
            assert_eq!(shard.option(flag), Some(value));
            assert!(shard.env[variable(flag)].is_null(), "{flag}");
        }
        assert_eq!(launch.count("WARN"), 0);
    }
}

#[test]
fn zero_turns_graphs_off_only_on_its_own() {
    let shard = Setup::new("--cuda-graphs 0").serve().child("shard");
    assert_eq!(shard.option("--cuda-graphs"), Some("0"));
    assert_has(&Setup::new("--cuda-graphs 0,4").refusal(), "Give 0 alone");
}

#[test]
fn another_backend_refuses_what_it_cannot_honour() {
    for flags in [
        "--kv-cache-dtype fp8_e5m2",
        "--matrix-kernel triton",
        "--attention-kernel torch",
    ] {
        assert_has(
            &Setup::new(&format!("--backend cpu {flags}")).refusal(),
            &format!("{flags} needs --backend cuda, not --backend cpu"),
        );
    }
    let launch = Setup::new("--backend cpu --cuda-graphs 1 --cuda-memory-fraction 0.5").serve();
    assert_eq!(launch.child("shard").option("--cuda-graphs"), Some("1"));
}

#[test]
fn an_integer_kv_cache_needs_a_cpu() {
    assert_has(
        &Setup::new("--backend cuda --kv-cache-dtype int8").refusal(),
        "--kv-cache-dtype int8 needs --backend cpu, not --backend cuda. On a GPU give fp8_e4m3fn or",
    );
    let launch = Setup::new("--backend cpu --kv-cache-dtype int4").serve();
    assert_eq!(
        launch.child("shard").option("--kv-cache-dtype"),
        Some("int4")
    );
}

#[test]
fn a_bad_value_exits_with_2() {
    for (flag, value) in [
        ("--cuda-memory-fraction", "0"),
        ("--cuda-memory-fraction", "90"),
        ("--cuda-memory-fraction", "nan"),
        ("--cuda-graphs", "1,many"),
        ("--kv-cache-dtype", "int2"),
        ("--matrix-kernel", "flash-attn"),
        ("--attention-kernel", "exllamav2"),
    ] {
        let mut launch = Setup::new(&format!("{flag} {value}")).start();
        launch.finish(2);
        assert_has(&launch.log[0], flag);
    }
}

#[test]
fn every_visible_gpu_gets_a_shard_unless_a_flag_says_otherwise() {
    for (flags, devices, count) in [
        ("", "2,GPU-5e1f", "2"),
        ("--sharded true", "0,1,2", "3"),
        ("--num-shard 2", "0,1,2", "2"),
        ("", "0", "1"),
        ("", "0,-1,1", "1"),
        ("--num-shard 1", "0,1", "1"),
        ("--sharded false", "0,1", "1"),
        ("--backend cpu", "0,1", "1"),
        ("--backend cpu --num-shard 3", "0", "3"),
    ] {
        let launch = Setup::new(flags)
            .env("CUDA_VISIBLE_DEVICES", devices)
            .serve();
        let shard = launch.child("shard");
        assert_eq!(shard.env["WORLD_SIZE"], count, "{flags} with {devices}");
        assert_eq!(shard.env["CUDA_VISIBLE_DEVICES"], devices);
    }
}

#[test]
fn more_shards_than_gpus_are_refused() {
    let refusal = |flags| Setup::new(flags).env("CUDA_VISIBLE_DEVICES", "0").refusal();
    assert_has(&refusal("--num-shard 2"), "at most --num-shard 1");
    assert_has(&refusal("--sharded true"), "finds no two GPUs");
}

/// A directory with an `nvidia-smi` that lists three GPUs, and a PATH that finds it.
fn three_gpus() -> (TempDir, String) {
    let tools = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let nvidia_smi = tools.path().join("nvidia-smi");
    let listing = "0, GPU-aa, NVIDIA A10G\n1, GPU-bb, Tesla T4\n2, GPU-cc, NVIDIA L4";
    fs::write(&nvidia_smi, format!("#!/bin/sh\necho '{listing}'\n")).unwrap();
    fs::set_permissions(nvidia_smi, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!(
        "{}:{}",
        tools.path().display(),
        std::env::var("PATH").unwrap()
    );
    (tools, path)
}

#[test]
fn the_compute_type_names_the_gpu_unless_it_is_given() {
    let (_tools, path) = three_gpus();
    for (devices, given, expected) in [
        ("0", "", Some("1-nvidia-a10g")),
        ("GPU-bb", "", Some("1-tesla-t4")),
        ("0", "mine", Some("mine")),
        ("", "", None),
    ] {
        let launch = Setup::new("")
            .env("CUDA_VISIBLE_DEVICES", devices)
            .env("COMPUTE_TYPE", given)
            .env("PATH", &path)
            .serve();
        assert_eq!(
            launch.child("router").env["COMPUTE_TYPE"].as_str(),
            expected
        );
    }
}

#[test]
fn a_container_lists_its_gpus_or_leaves_them_to_nvidia_smi() {
    let (_tools, path) = three_gpus();
    for (devices, count) in [("4,5", 2), ("all", 3)] {
        let launch = Setup::new("")
            .without_env("CUDA_VISIBLE_DEVICES")
            .env("NVIDIA_VISIBLE_DEVICES", devices)
            .env("PATH", &path)
            .serve();
        assert_eq!(launch.count(&format!("{count} GPUs are visible")), 1);
    }
}
