//! Rewords llguidance's errors for the client.

use std::fmt::Display;

/// Errors quote the grammar, so each line is cut to this many characters.
const MAX_ERROR_LINE: usize = 200;

/// Removes positions in the Lark source and quotes from it, since the client did not write it.
pub fn describe(error: impl Display) -> String {
    let message = error.to_string();
    let message = match message
        .strip_prefix("at ")
        .and_then(|rest| rest.split_once("): "))
    {
        Some((_position, cause)) => cause,
        None => &message,
    };
    if message.starts_with("NoExtension") {
        return "no token can continue it".to_owned();
    }
    let is_appendix = |line: &str| {
        let number = line.split_once(" | ").map(|(number, _)| number.trim());
        line.starts_with('<') || number.is_some_and(|number| number.parse::<u32>().is_ok())
    };
    let lines = message.lines().take_while(|line| !is_appendix(line));
    let lines: Vec<_> = lines
        .map(|line| format!("{line:.MAX_ERROR_LINE$}"))
        .collect();
    lines.join("\n")
}
