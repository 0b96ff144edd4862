//! What each flag and variable does to the children, and which are refused.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;

use nix::sys::signal::Signal;

use crate::harness::{Setup, assert_has, help, variable};

const ROUTER_SETTINGS: [(&str, &str); 19] = [
    ("--max-input-tokens", "101"),
    ("--max-total-tokens", "102"),
    ("--max-batch-prefill-tokens", "103"),
    ("--max-batch-total-tokens", "104"),
    ("--max-batch-size", "105"),
    ("--max-concurrent-requests", "106"),
    ("--max-best-of", "107"),
    ("--max-stop-sequences", "108"),
    ("--max-top-n-tokens", "109"),
    ("--max-client-batch-size", "110"),
    ("--payload-limit", "111"),
    ("--validation-workers", "112"),
    ("--total-payload-limit", "111"),
    ("--keep-alive-timeout", "113"),
    ("--prefix-caching", "false"),
    ("--speculate", "3"),
    ("--watermark-gamma", "0.25"),
    ("--watermark-delta", "1.5"),
    ("--otlp-service-name", "llm"),
];

#[test]
fn every_flag_but_env_has_a_variable() {
    for entry in help() {
        let (flag, text) = (&entry.flag, &entry.text);
        let has_variable = text.contains(&format!("[env: {}", variable(flag)));
        assert_eq!(has_variable, flag != "--env", "{text}");
    }
}

#[test]
fn the_children_get_their_flags() {
    let launch = Setup::new(
        "--model-id org/model --revision=v2 --quantize exl2 --dtype float32 --backend reference \
         --threads 3 --shard-uds-path s --hostname localhost --log-level warn \
         --cors-allow-origin https://a.test --cors-allow-origin https://b.test",
    )
    .serve();
    let model = "org/model --revision v2 --quantize exl2";
    let log = "--logger-level WARNING --json-output";
    assert_eq!(
        launch.child("download").arguments,
        format!("download-weights {model} {log}")
    );
    let shard = launch.child("shard");
    assert_eq!(
        shard.arguments,
        format!("serve {model} --dtype float32 --backend reference --threads 3 {log} --uds-path s")
    );
    assert_eq!([&shard.env["RANK"], &shard.env["WORLD_SIZE"]], ["0", "1"]);
    let router = launch.child("router");
    assert_eq!(
        router.arguments,
        "--master-shard-uds-path s-0 --model-id org/model --hostname 127.0.0.1 --json-output \
         --port 0 --cors-allow-origin https://a.test --cors-allow-origin https://b.test"
    );
    assert_eq!(router.env["LOG_LEVEL"], "warn");
}

#[test]
fn adapters_are_downloaded_and_reach_the_shard_with_the_rope_scaling() {
    let adapters = "org/sql@v2,poems=/data/poems";
    let setup = Setup::new("--rope-scaling dynamic --rope-factor 2.5");
    let launch = setup.env("LORA_ADAPTERS", adapters).serve();
    let (download, shard) = (launch.child("download"), launch.child("shard"));
    assert_eq!(download.option("--lora-adapters"), Some(adapters));
    assert_eq!(shard.option("--lora-adapters"), Some(adapters));
    assert_eq!(shard.option("--rope-scaling"), Some("dynamic"));
    assert_eq!(shard.option("--rope-factor"), Some("2.5"));
}

#[test]
fn a_draft_model_is_downloaded_and_a_shard_is_told_when_speculation_is_off() {
    let launch = Setup::new("--draft-model org/small --speculate 3").serve();
    let (download, shard) = (launch.child("download"), launch.child("shard"));
    assert_eq!(download.option("--draft-model"), Some("org/small"));
    assert_eq!(shard.option("--draft-model"), Some("org/small"));
    assert_eq!(shard.option("--speculate"), None);
    let shard = Setup::new("--speculate 0").serve().child("shard");
    assert_eq!(shard.option("--speculate"), Some("0"));
    let refusal = Setup::new("--draft-model org/small --speculate 0").refusal();
    assert_has(&refusal, "--speculate 0 leaves --draft-model nothing to do");
}

/// `test_cli.py` gives the shard the same values.
#[test]
fn a_rope_factor_is_any_finite_number_above_0() {
    let shard = Setup::new("--rope-factor 0.5").serve().child("shard");
    assert_eq!(shard.option("--rope-factor"), Some("0.5"));
    for factor in ["0", "-1", "inf", "nan"] {
        let mut launch = Setup::new(&format!("--rope-factor={factor}")).start();
        launch.finish(2);
        assert_eq!(launch.count("give a finite number above 0"), 1);
    }
}

#[test]
fn variables_reach_the_router_as_flags_only() {
    let mut setup = Setup::new("");
    for (flag, value) in ROUTER_SETTINGS {
        setup = setup.env(&variable(flag), value);
    }
    let router = setup.serve().child("router");
    for (flag, value) in ROUTER_SETTINGS {
        assert_eq!(router.option(flag), Some(value));
        assert!(router.env[variable(flag)].is_null(), "{flag}");
    }
}

#[test]
fn switches_and_the_collector_reach_the_router() {
    let setup = Setup::new("--disable-grammar-support --otlp-endpoint http://127.0.0.1:1");
    let setup = setup.env("ALLOW_SPECIAL_TOKENS_IN_CHAT", "true");
    let launch = setup.env("PREFIX_CACHING", "0").serve();
    let router = launch.child("router");
    assert_eq!(router.option("--prefix-caching"), Some("0"));
    assert_has(&router.arguments, "--disable-grammar-support");
    assert_has(&router.arguments, "--allow-special-tokens-in-chat");
    assert!(!router.arguments.contains("127.0.0.1:1"));
    assert_eq!(router.env["OTLP_ENDPOINT"], "http://127.0.0.1:1");
    assert_eq!(launch.count("WARN"), 0);
}

#[test]
fn the_prefix_cache_on_disk_needs_its_folder_and_prefix_caching() {
    let launch = Setup::new("--prefix-cache-dir p --prefix-cache-size 0.5").serve();
    let arguments = launch.child("shard").arguments;
    assert_has(&arguments, "--prefix-cache-dir p --prefix-cache-size 0.5");
    for (flags, message) in [
        ("--prefix-cache-dir p --prefix-caching 0", "which is off"),
        ("--prefix-cache-size 1", "Give that too"),
    ] {
        assert_has(&Setup::new(flags).refusal(), message);
    }
}

#[test]
fn a_flag_beats_its_variable_and_an_empty_variable_is_unset() {
    let launch = Setup::new("--model-id flag --max-input-length 7")
        .env("MODEL_ID", "variable")
        .env("QUANTIZE", "")
        .env("TRUST_REMOTE_CODE", "false")
        .env("DISABLE_GRAMMAR_SUPPORT", "false")
        .env("MAX_BEST_OF", "")
        .serve();
    assert_eq!(
        launch.child("download").arguments,
        "download-weights flag --logger-level INFO --json-output"
    );
    let router = launch.child("router");
    assert_eq!(router.option("--max-input-tokens"), Some("7"));
    assert!(!router.arguments.contains("--disable-grammar-support"));
    assert_eq!(router.option("--max-best-of"), None);
}

#[test]
fn hub_settings_reach_the_download_and_the_shard() {
    let launch = Setup::new("--huggingface-hub-cache cache --weights-cache-override .")
        .env("HF_TOKEN", "token")
        .env("HF_HUB_OFFLINE", "1")
        .env("HF_HUB_ENABLE_HF_TRANSFER", "1")
        .serve();
    for env in ["download", "shard"].map(|role| launch.child(role).env) {
        assert_eq!(env["HF_HUB_CACHE"], "cache");
        assert_eq!(env["WEIGHTS_CACHE_OVERRIDE"], ".");
        assert_eq!(env["HF_TOKEN"], "token");
        assert_eq!(env["HF_HUB_OFFLINE"], "1");
        assert!(env["HF_HUB_ENABLE_HF_TRANSFER"].is_null());
    }
}

#[test]
fn a_container_name_as_hostname_means_every_address() {
    let launch = Setup::new("").env("HOSTNAME", "llm-5d9c7b").serve();
    assert_eq!(launch.child("router").option("--hostname"), Some("0.0.0.0"));
    assert_has(launch.find("llm-5d9c7b").1, "WARN");
}

#[test]
fn the_api_key_reaches_only_the_routers_environment() {
    let launch = Setup::new("--log-level debug --env")
        .env("API_KEY", "s3cret")
        .serve();
    let router = launch.child("router");
    assert_eq!(router.env["API_KEY"], "s3cret");
    assert!(!router.arguments.contains("s3cret"));
    assert!(launch.child("shard").env["API_KEY"].is_null());
    assert_eq!(launch.count("s3cret"), 0);

    let mut help = Setup::new("--help").env("API_KEY", "s3cret").start();
    help.finish(0);
    assert_eq!(help.count("s3cret"), 0);
}

#[test]
fn env_logs_facts_and_carries_on() {
    let launch = Setup::new("-e").serve();
    assert_has(launch.find("Build:").1, env!("CARGO_PKG_VERSION"));
}

#[test]
fn each_ignored_setting_gets_one_line() {
    let flags = "--waiting-served-ratio=1.2 --max-waiting-tokens=9 --disable-custom-kernels \
        --usage-stats=off --prometheus-port=9000 --master-addr=localhost \
        --master-port=29500 --enable-prefill-logprobs \
        --ngrok-authtoken=s3cret --trust-remote-code";
    let launch = Setup::new(flags)
        .env("NGROK_EDGE", "x")
        .env("ATTENTION", "paged")
        .serve();
    let names = flags.split(' ').map(|flag| flag.split('=').next().unwrap());
    for name in names.chain(["--ngrok-edge", "ATTENTION"]) {
        assert_eq!(launch.count(&format!("{name} has no effect")), 1, "{name}");
    }
    assert_eq!(launch.count("s3cret"), 0);
    assert_eq!(
        Setup::new("--num-shard 1 --sharded false")
            .serve()
            .count("WARN"),
        0
    );
}

#[test]
fn unsupported_flags_are_refused_by_name_and_value() {
    for flags in ["--quantize marlin", "--ngrok"] {
        assert_has(
            &Setup::new(flags).refusal(),
            &format!("{flags} is not supported. "),
        );
    }
    assert_has(
        &Setup::new("").env("NGROK", "true").refusal(),
        "--ngrok is not supported",
    );
}

#[test]
fn contradictions_name_both_flags() {
    for (first, second) in [
        ("--max-input-tokens 8", "--max-input-length 9"),
        ("--max-input-tokens 8", "--max-total-tokens 8"),
        ("--max-input-tokens 8", "--max-batch-total-tokens 8"),
        ("--max-total-tokens 9", "--max-batch-total-tokens 8"),
        ("--total-payload-limit 8", "--payload-limit 9"),
        ("--sharded true", "--num-shard 1"),
        ("--sharded false", "--num-shard 2"),
        ("--sharded false", "--nnodes 2"),
        ("--num-shard 3", "--nnodes 2"),
        ("--node-rank 2", "--nnodes 2"),
    ] {
        let line = Setup::new(&format!("{first} {second}")).refusal();
        assert_has(&line, first);
        assert_has(&line, second);
    }
    let below_the_default = Setup::new("--total-payload-limit 1999999").refusal();
    assert_has(&below_the_default, "--payload-limit 2000000");
    let tightest = "--max-input-tokens 8 --max-input-length 8 --max-total-tokens 9 \
                    --max-batch-total-tokens 9";
    let router = Setup::new(tightest).serve().child("router");
    assert_eq!(router.option("--max-input-tokens"), Some("8"));
}

#[test]
fn missing_paths_are_refused() {
    for flags in [
        "--tokenizer-config-path absent",
        "--weights-cache-override absent",
    ] {
        assert_has(&Setup::new(flags).refusal(), &format!("{flags} is not a"));
    }
}

#[test]
fn what_does_not_parse_exits_with_2() {
    for (setup, flag) in [
        (Setup::new("--no-such-flag"), "--no-such-flag"),
        (Setup::new("--quantize hqq"), "--quantize"),
        (Setup::new("--max-batch-size 0"), "--max-batch-size"),
        (Setup::new("--max-best-of 0"), "--max-best-of"),
        (Setup::new("--payload-limit 0"), "--payload-limit"),
        (Setup::new("--threads 0"), "--threads"),
        (Setup::new("--keep-alive-timeout 0"), "--keep-alive-timeout"),
        (Setup::new("--watermark-gamma 1.5"), "--watermark-gamma"),
        (Setup::new("--watermark-delta inf"), "--watermark-delta"),
        (Setup::new("").env("PORT", "http"), "--port"),
        (Setup::new("").env("JSON_OUTPUT", "maybe"), "--json-output"),
        (Setup::new("").env("API_KEY", ""), "--api-key"),
    ] {
        let mut launch = setup.start();
        launch.finish(2);
        assert_has(&launch.log[0], flag);
    }
}

#[test]
fn a_port_in_use_is_reported_before_the_download() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let line = Setup::new(&format!("-p {}", address.port())).refusal();
    assert_has(&line, &format!("{address}: Address already in use"));
}

#[test]
fn a_port_that_an_exiting_router_holds_is_waited_for() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let mut launch = Setup::new(&format!("-p {}", address.port())).start();
    launch.wait_for(&format!("{address} is in use; waiting"));
    drop(listener);
    launch.wait_for("Connected");
}

#[test]
fn a_signal_ends_the_wait_for_a_port() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let mut launch = Setup::new(&format!("-p {port}")).start();
    launch.wait_for("is in use; waiting");
    launch.signal(Signal::SIGTERM);
    assert_has(&launch.finish(0), "Stopped");
}

#[test]
fn each_launch_has_a_private_socket_directory() {
    let launches = [Setup::new("").serve(), Setup::new("").serve()];
    let [first, second] = launches.each_ref().map(|launch| {
        let shard = launch.child("shard");
        Path::new(shard.option("--uds-path").unwrap())
            .parent()
            .unwrap()
            .to_owned()
    });
    assert_ne!(first.file_name(), second.file_name());
    assert_eq!(
        first.metadata().unwrap().permissions().mode() & 0o777,
        0o700
    );
}

#[test]
fn a_stale_socket_is_replaced_and_removed_at_exit() {
    let setup = Setup::new("--shard-uds-path s");
    let path = setup.file("s-0");
    drop(UnixListener::bind(&path).unwrap());
    let mut launch = setup.serve();
    launch.signal(Signal::SIGTERM);
    launch.finish(0);
    assert!(!path.exists());
}

#[test]
fn a_socket_that_an_exiting_shard_holds_is_waited_for() {
    // A killed shard leaves its socket's file, and one that stops cleanly removes it.
    for stops_cleanly in [false, true] {
        let setup = Setup::new("--shard-uds-path s");
        let path = setup.file("s-0");
        let listener = UnixListener::bind(&path).unwrap();
        let mut launch = setup.start();
        launch.wait_for("s-0 is in use; waiting");
        if stops_cleanly {
            fs::remove_file(&path).unwrap();
        } else {
            drop(listener);
        }
        launch.wait_for("Connected");
    }
}

#[test]
fn a_socket_path_that_cannot_be_used_is_refused_and_left_alone() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name);
    let _listener = UnixListener::bind(path("live-0")).unwrap();
    fs::write(path("file-0"), "").unwrap();
    for (name, problem) in [
        ("live", "in use by another server"),
        ("file", "another kind of file"),
        ("absent/s", "no existing directory"),
        (&"s".repeat(120), "too long"),
    ] {
        let setup = Setup::new("").env("SHARD_UDS_PATH", path(name).to_str().unwrap());
        assert_has(&setup.refusal(), problem);
    }
    assert!(path("live-0").exists() && path("file-0").exists());
}

#[test]
fn programs_are_sought_beside_the_launcher_then_on_the_path() {
    let (setup, other) = (Setup::new(""), Setup::new(""));
    fs::remove_file(setup.program("text-generation-router")).unwrap();
    let beside = setup.program("text-generation-server");
    let path = format!(
        "{}:{}",
        other.program("").display(),
        std::env::var("PATH").unwrap()
    );
    let launch = setup.env("PATH", &path).serve();
    assert_eq!(Path::new(&launch.child("shard").program), beside);
    assert_eq!(
        Path::new(&launch.child("router").program),
        other.program("text-generation-router")
    );

    let setup = Setup::new("").env("PATH", "");
    fs::remove_file(setup.program("text-generation-router")).unwrap();
    assert_has(&setup.refusal(), "Cannot find text-generation-router");
}
