//! Writes `docs/flags.md` from the flags' definitions, and fails when the two differ.

use std::fmt::Write;
use std::{env, fs};

use clap::{Arg, CommandFactory};

use crate::args::Args;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/flags.md");

const INTRODUCTION: &str = "\
# Flags

<!-- Generated from launcher/src/args.rs by `UPDATE_DOCS=1 cargo test --workspace manual`. -->

These are the flags of [`text-generation-launcher`](launcher.md). Each but `--env` also reads a variable
with its name in capitals: `--max-total-tokens` is `MAX_TOTAL_TOKENS`. The flag wins. A switch's variable
is `true` or `false`. An empty variable counts as unset, except that an empty `API_KEY` is an error.
";

fn manual() -> String {
    let (mut page, mut section) = (INTRODUCTION.to_owned(), None);
    for flag in Args::command().get_arguments() {
        let heading = flag.get_help_heading().unwrap_or("General");
        if section.replace(heading.to_owned()).as_deref() != Some(heading) {
            let columns = "| Flag | Default | Description |\n|---|---|---|";
            writeln!(page, "\n## {heading}\n\n{columns}").unwrap();
        }
        let (description, default) = describe(flag);
        writeln!(page, "| {} | {default} | {description} |", usage(flag)).unwrap();
    }
    page
}

fn usage(flag: &Arg) -> String {
    let mut usage = format!("`--{}", flag.get_long().unwrap());
    if flag.get_action().takes_values() {
        let choices = flag.get_possible_values();
        let choices: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
        if choices.is_empty() || flag.is_hide_possible_values_set() {
            write!(usage, " {}", flag.get_value_names().unwrap()[0]).unwrap();
        } else {
            write!(usage, " {}", choices.join("\\|")).unwrap();
        }
    }
    match flag.get_short() {
        Some(letter) => format!("{usage}`, `-{letter}`"),
        None => format!("{usage}`"),
    }
}

/// The help and the default. A default that a child owns is known only from the help.
fn describe(flag: &Arg) -> (String, String) {
    let help = flag.get_help().expect("every flag has help").to_string();
    if let Some((description, default)) = help.split_once(" [default: ") {
        return (description.into(), default.trim_end_matches(']').into());
    }
    let default = flag.get_default_values().first();
    let default = default.map(|value| value.display().to_string());
    (help, default.unwrap_or_default())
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
