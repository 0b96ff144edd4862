//! The other nodes, as node 0 sees them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::{join_all, select_all};
use log::{info, warn};
use subtle::ConstantTimeEq;
use text_generation_common::SECRET_VARIABLE;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{interval, sleep, timeout};

use super::link::{self, JOIN_TIMEOUT, Link, Message, WAITING_REMINDER};
use crate::commits::Commits;
use crate::exit::Crash;
use crate::topology::{Master, NodeAddresses, Topology};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// A launch on one machine has no followers.
#[derive(Default)]
pub struct Followers {
    pub addresses: Option<NodeAddresses>,
    nodes: BTreeMap<u32, Node>,
    /// The first node that was told to stop.
    leaving: watch::Sender<Option<u32>>,
}

struct Node {
    link: Link,
    state: NodeState,
}

#[derive(Clone, Copy, PartialEq)]
enum NodeState {
    /// The node is downloading, or killing its shards.
    Preparing,
    Idle,
    Loading,
    Loaded,
}

impl Followers {
    /// Waits until every other node has joined, and then closes the port.
    pub async fn wait_for_all(
        &mut self,
        topology: &Topology,
        silence: Option<Duration>,
    ) -> Result<()> {
        let Some(master) = &topology.master else {
            return Ok(());
        };
        let Master { host, port, .. } = master;
        let listener = TcpListener::bind((host.as_str(), *port))
            .await
            .with_context(|| {
                format!(
                    "Node 0 needs a --master-addr of this machine and a free --master-port, \
                     but cannot listen on {host}:{port}"
                )
            })?;
        let address = listener.local_addr()?;
        ensure!(
            !address.ip().is_unspecified(),
            "--master-addr {host} must be an address at which the other nodes reach this one"
        );
        self.addresses = Some(NodeAddresses {
            master: address.ip(),
            own: address.ip(),
        });

        let topology = Rc::new(topology.clone());
        let mut candidates = JoinSet::new();
        let mut reminders = interval(WAITING_REMINDER);
        let mut deadline = std::pin::pin!(sleep(JOIN_TIMEOUT));
        loop {
            let absent = (1..topology.nodes).filter(|node| !self.nodes.contains_key(node));
            let absent = absent
                .map(|node| node.to_string())
                .collect::<Vec<_>>()
                .join(", ");
            if absent.is_empty() {
                return Ok(());
            }
            tokio::select! {
                // A connection that fails this early is dropped, and the wait goes on.
                Ok((stream, _)) = listener.accept() => if let Ok(link) = Link::new(stream, silence) {
                    candidates.spawn_local(authenticate(link, Rc::clone(&topology)));
                },
                Some(Ok(Some((node, link)))) = candidates.join_next() => self.admit(node, link).await,
                message = self.next_message() => drop(message?),
                _ = reminders.tick() => info!("Waiting at {address} for node {absent}"),
                () = &mut deadline => bail!(
                    "Node {absent} has not joined in {} minutes; check that it runs and can reach {address}",
                    JOIN_TIMEOUT.as_secs() / 60
                ),
            }
        }
    }

    async fn admit(&mut self, node: u32, link: Link) {
        if self.nodes.contains_key(&node) {
            return refuse(link, format!("another launcher has --node-rank {node}")).await;
        }
        info!("Node {node} has joined from {}", link.peer.ip());
        let state = NodeState::Preparing;
        self.nodes.insert(node, Node { link, state });
    }

    /// Where the router finds their shards, in rank order.
    pub fn shard_addresses(&self, topology: &Topology) -> Vec<SocketAddr> {
        let mut addresses = Vec::new();
        for (&number, node) in &self.nodes {
            let ports = topology
                .ranks_of(number)
                .filter_map(|rank| Some(topology.master.as_ref()?.shard_port(rank)));
            addresses.extend(ports.map(|port| SocketAddr::new(node.link.peer.ip(), port)));
        }
        addresses
    }

    pub fn are_idle(&self) -> bool {
        self.nodes
            .values()
            .all(|node| node.state == NodeState::Idle)
    }

    pub fn have_loaded(&self) -> bool {
        self.nodes
            .values()
            .all(|node| node.state == NodeState::Loaded)
    }

    pub fn pin(&self, commits: &Commits) {
        for node in self.nodes.values() {
            node.link.send(Message::Pin(commits.clone()));
        }
    }

    pub fn start_shards(&mut self) {
        for node in self.nodes.values_mut() {
            node.link.send(Message::Start);
            node.state = NodeState::Loading;
        }
    }

    pub fn kill_shards(&mut self) {
        for node in self.nodes.values_mut() {
            node.link.send(Message::Kill);
            node.state = NodeState::Preparing;
        }
    }

    /// Completes with a node's rank once [`Self::next_message`] has received its shutdown request.
    pub fn shutdown_request(&self) -> impl Future<Output = u32> + use<> {
        let mut leaving = self.leaving.subscribe();
        async move {
            let node = leaving.wait_for(Option::is_some).await;
            (node.ok().and_then(|node| *node)).expect("the followers outlive the launch")
        }
    }

    /// Waits for one message, and returns the crash if it reports one. An error means that a node
    /// is lost for good. Safe to cancel.
    pub async fn next_message(&mut self) -> Result<Option<Crash>> {
        if self.nodes.is_empty() {
            return std::future::pending().await;
        }
        let messages = (self.nodes.iter_mut()).map(|(&number, node)| {
            Box::pin(async move { (number, node.link.receive().await, node) })
        });
        let ((number, message, node), ..) = select_all(messages).await;
        match message.with_context(|| format!("Lost node {number} at {}", node.link.peer.ip()))? {
            Message::Idle => node.state = NodeState::Idle,
            // The follower may have sent this before it received a `Kill`.
            Message::Loaded if node.state != NodeState::Loading => {}
            Message::Loaded => node.state = NodeState::Loaded,
            Message::Crashed(crash) => return Ok(Some(crash)),
            Message::ShutdownRequest => drop(self.leaving.send_replace(Some(number))),
            Message::Bye(Some(cause)) => bail!("Node {number} failed: {cause}"),
            Message::Bye(None) => bail!("Node {number} was stopped"),
            Message::Hello { .. } | Message::Pin(_) | Message::Start | Message::Kill => {
                bail!("Node {number} spoke out of turn")
            }
        }
        Ok(None)
    }

    pub async fn close(self, failure: Option<String>) {
        let close = |node: Node| node.link.close(failure.clone());
        join_all(self.nodes.into_values().map(close)).await;
    }
}

/// Returns the node rank and the link of a caller that belongs to this launch, and refuses others.
async fn authenticate(mut link: Link, topology: Rc<Topology>) -> Option<(u32, Link)> {
    let Ok(Ok(Message::Hello {
        secret,
        node,
        setup,
    })) = timeout(HELLO_TIMEOUT, link.receive()).await
    else {
        return None;
    };
    let expected = link::describe_setup(&topology);
    let own_secret = topology.master.as_ref()?.secret.as_bytes();
    let reason = if secret.as_bytes().ct_ne(own_secret).into() {
        format!("{SECRET_VARIABLE} differs between the nodes")
    } else if setup != expected || !(1..topology.nodes).contains(&node) {
        format!("node {node} is {setup}, but node 0 is {expected}")
    } else {
        return Some((node, link));
    };
    refuse(link, reason).await;
    None
}

async fn refuse(link: Link, reason: String) {
    let refusal = format!("Refused the node at {}: {reason}", link.peer.ip());
    warn!("{refusal}");
    link.close(Some(refusal)).await;
}
