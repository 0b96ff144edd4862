//! The real launcher, with `stand_in.py` for its children.
#![cfg(target_os = "linux")]

mod flags;
mod gpu;
mod harness;
mod manual;
mod nodes;
mod output;
mod recovery;
mod status;
mod supervision;
