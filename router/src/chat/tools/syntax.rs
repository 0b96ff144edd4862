//! How each family of models writes tool calls. The call itself is JSON in all of them; they differ
//! in the key of its arguments, and in the text around it.

pub struct ToolSyntax {
    pub(super) arguments_key: &'static str,
    /// Without delimiters, a single call is the whole output.
    pub(super) delimiters: Option<Delimiters>,
    /// Whether this is the template's own syntax, which the template then explains to the model.
    pub is_native: bool,
}

/// The text around calls: `marker`, `before`, the calls separated by `between`, and `after`. Each
/// string may be a special token. None may contain `{` or `"`, which the parser takes for JSON.
pub(super) struct Delimiters {
    pub marker: &'static str,
    pub before: &'static [&'static str],
    pub between: &'static [&'static str],
    pub after: &'static [&'static str],
}

/// The syntax that we teach to a model whose template has none that we know.
pub const PLAIN: ToolSyntax = ToolSyntax {
    arguments_key: "arguments",
    delimiters: None,
    is_native: false,
};

pub const LLAMA: ToolSyntax = ToolSyntax {
    arguments_key: "parameters",
    delimiters: None,
    is_native: true,
};

/// Hermes models use this syntax too.
pub const QWEN: ToolSyntax = ToolSyntax {
    arguments_key: "arguments",
    delimiters: Some(Delimiters {
        marker: "<tool_call>",
        before: &["\n"],
        between: &["\n", "</tool_call>", "\n", "<tool_call>", "\n"],
        after: &["\n", "</tool_call>"],
    }),
    is_native: true,
};

pub const MISTRAL: ToolSyntax = ToolSyntax {
    delimiters: Some(Delimiters {
        marker: "[TOOL_CALLS]",
        before: &["["],
        between: &[", "],
        after: &["]"],
    }),
    ..QWEN
};

impl ToolSyntax {
    pub fn of_template(source: &str) -> &'static Self {
        // Later templates of Qwen and Mistral keep the marker, but put no JSON call after it.
        if source.contains("<tool_call>") && !source.contains("<function=") {
            &QWEN
        } else if source.contains("[TOOL_CALLS]") && !source.contains("[ARGS]") {
            &MISTRAL
        } else if source.contains("ipython") {
            &LLAMA
        } else {
            &PLAIN
        }
    }
}
