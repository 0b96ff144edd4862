//! Launchers that act as several machines, on the loopback interface.

use std::fs;
use std::net::TcpListener;
use std::path::Path;

use nix::sys::signal::{Signal, kill};

use crate::harness::{Launch, Setup, assert_has, is_running};

const SECRET: &str = "open-sesame";

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}

fn node(rank: u32, port: u16, flags: &str) -> Setup {
    let place =
        format!("--nnodes 2 --node-rank {rank} --master-addr 127.0.0.1 --master-port {port}");
    Setup::new(&format!("{place} --log-level debug {flags}")).env("SHARD_SECRET", SECRET)
}

fn pair(flags: &str) -> (Launch, Launch) {
    let port = free_port();
    let follower = node(1, port, flags).start();
    (node(0, port, flags).serve(), follower)
}

#[test]
fn node_0_routes_to_the_shards_of_the_other_and_stops_it() {
    let port = free_port();
    let mut follower = node(1, port, "--num-shard 4").start();
    let mut leader = node(0, port, "--num-shard 4").serve();

    let (router, shard) = (leader.child("router"), follower.child("shard"));
    let remote = format!(
        "--remote-shard 127.0.0.1:{} --remote-shard 127.0.0.1:{}",
        port + 3,
        port + 4
    );
    assert_has(&router.arguments, &remote);
    assert_has(&remote, shard.option("--listen").unwrap());
    assert_eq!(leader.child("shard").option("--listen"), None);
    assert_eq!(
        [&shard.env["WORLD_SIZE"], &shard.env["LOCAL_WORLD_SIZE"]],
        ["4", "2"]
    );
    assert_eq!(shard.env["MASTER_PORT"], (port + 1).to_string());
    assert_eq!(follower.child("download").option("--num-shard"), Some("4"));
    assert!(follower.try_child("router").is_none());

    leader.signal(Signal::SIGTERM);
    for (launch, child) in [(&mut leader, router), (&mut follower, shard)] {
        launch.finish(0);
        assert_eq!(child.env["SHARD_SECRET"], SECRET);
        assert!(!child.arguments.contains(SECRET) && launch.count(SECRET) == 0);
    }
}

#[test]
fn several_nodes_need_a_secret_and_an_address() {
    let without_secret = node(0, free_port(), "").env("SHARD_SECRET", "");
    assert_has(&without_secret.refusal(), "needs SHARD_SECRET");
    assert_has(&Setup::new("--nnodes 2").refusal(), "needs --master-addr");
}

#[test]
fn a_node_that_does_not_belong_is_refused_and_the_right_one_still_joins() {
    let port = free_port();
    let mut leader = node(0, port, "").start();
    let stranger = node(1, port, "").env("SHARD_SECRET", "open-barley");
    assert_has(&stranger.start().finish(1), "SHARD_SECRET differs");
    assert_has(
        &node(1, port, "--num-shard 4").start().finish(1),
        "--num-shard 4, but node 0",
    );
    let _follower = node(1, port, "").start();
    leader.wait_for("Connected");
}

#[test]
fn a_crash_on_either_node_restarts_the_shards_of_both() {
    let (mut leader, follower) = pair("");
    for rank in 0..2 {
        let old = [&leader, &follower].map(|launch| launch.child("shard").pid);
        kill(old[rank], Signal::SIGKILL).unwrap();
        leader.wait_for_count("The shards are back", rank + 1);
        leader.find(&format!("Shard {rank} was killed by SIGKILL"));
        assert!(!old.into_iter().any(is_running));
        assert!(is_running(leader.child("shard").pid) && is_running(follower.child("shard").pid));
    }
}

#[test]
fn a_node_fetches_and_keeps_loading_the_commit_of_node_0() {
    let port = free_port();
    let own = "resolve({'model@main': 'old', 'other@main': 'own'})";
    let follower = node(1, port, "").script("download", own).start();
    let leader = node(0, port, "").script("download", "resolve({'model@main': 'new'})");
    let mut leader = leader.serve();

    let first = follower.child("shard");
    kill(first.pid, Signal::SIGKILL).unwrap();
    leader.wait_for("The shards are back");
    for child in [follower.child("download"), first, follower.child("shard")] {
        let expected = r#"{"model@main":"new","other@main":"own"}"#;
        assert_eq!(child.env["SHARDLINE_COMMITS"], expected);
    }
}

#[test]
fn another_node_makes_its_socket_directory_again_too() {
    let (mut leader, follower) = pair("");
    let shard = follower.child("shard");
    let prefix = Path::new(shard.option("--uds-path").unwrap());
    fs::remove_dir_all(prefix.parent().unwrap()).unwrap();
    kill(shard.pid, Signal::SIGKILL).unwrap();
    leader.wait_for("The shards are back");
}

#[test]
fn a_failure_to_start_on_one_node_is_the_last_error_of_both() {
    for role in ["download", "shard"] {
        let port = free_port();
        let mut follower = node(1, port, "")
            .script(role, "fail('No such file')")
            .start();
        assert_has(&node(0, port, "").start().finish(1), "No such file");
        assert_has(&follower.finish(1), "No such file");
    }
}

#[test]
fn a_node_that_dies_or_falls_silent_ends_the_other() {
    let (leader, mut follower) = pair("");
    leader.signal(Signal::SIGKILL);
    assert_has(&follower.finish(1), "Lost node 0 at 127.0.0.1");

    let (mut leader, follower) = pair("--shard-timeout 3");
    follower.signal(Signal::SIGSTOP);
    assert_has(
        &leader.finish(1),
        "Lost node 1 at 127.0.0.1: nothing has come from it for 3 s",
    );
}

#[test]
fn a_node_that_is_told_to_stop_serves_until_the_router_is_done() {
    let port = free_port();
    let mut follower = node(1, port, "").start();
    let router = "serve(lambda: wait_for('done'))";
    let mut leader = node(0, port, "").script("router", router).serve();
    follower.signal(Signal::SIGTERM);
    leader.wait_for("router got SIGTERM");
    assert!(is_running(follower.child("shard").pid));
    leader.release("done");
    assert_has(&leader.finish(1), "Node 1 was stopped");
    follower.finish(0);
}
