//! Writes `docs/flags.md` from the launcher's `--help`, and fails when the two differ.

use std::fmt::Write;
use std::{env, fs};

use crate::harness::{HelpEntry, help};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/flags.md");

const INTRODUCTION: &str = "\
# Flags

<!-- Generated from the launcher's --help by `UPDATE_DOCS=1 cargo test --workspace manual`. -->

These are the flags of [`text-generation-launcher`](launcher.md). Each but `--env` also reads a variable
with its name in capitals: `--max-total-tokens` is `MAX_TOTAL_TOKENS`. The flag wins. A switch's variable
is `true` or `false`. An empty variable counts as unset, except that an empty `API_KEY` is an error.
";

fn manual() -> String {
    let mut page = INTRODUCTION.to_owned();
    for section in help().chunk_by(|a, b| a.heading == b.heading) {
        let heading = section[0].heading.replace("Options", "General");
        let columns = "| Flag | Default | Description |\n|---|---|---|";
        writeln!(page, "\n## {heading}\n\n{columns}").unwrap();
        for entry in section {
            let default = entry.note("default").unwrap_or_default();
            let description = entry.text.split(" [").next().unwrap();
            writeln!(page, "| {} | {default} | {description} |", usage(entry)).unwrap();
        }
    }
    page
}

fn usage(entry: &HelpEntry) -> String {
    let flag = &entry.flag;
    let usage = match (&entry.value_name, entry.note("possible values")) {
        (None, _) => format!("`{flag}`"),
        (Some(name), None) => format!("`{flag} {name}`"),
        (_, Some(choices)) => format!("`{flag} {}`", choices.replace(", ", "\\|")),
    };
    match &entry.short {
        Some(short) => format!("{usage}, `{short}`"),
        None => usage,
    }
}

#[test]
fn the_page_of_flags_is_up_to_date() {
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PATH, manual()).unwrap();
    }
    assert!(
        fs::read_to_string(PATH).unwrap() == manual(),
        "docs/flags.md is out of date; run `UPDATE_DOCS=1 cargo test --workspace manual`"
    );
}
