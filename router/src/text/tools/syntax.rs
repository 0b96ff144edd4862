//! How models write tool calls. A call is `{"name": "…", "arguments": {…}}` in each of these
//! syntaxes; they differ in what surrounds it.

use serde_json::Value;

use crate::text::Tokenizer;

/// Every call begins so. The grammar's rule `call` is the rest.
pub const CALL_START: &str = r#"{"name""#;

const PROSE_OR_BARE_CALL: &str = r#"
start: PROSE? | OPENING call
OPENING: /[ \t\r\n]*/ "{" /[ \t\r\n]*/ "\"name\""
PROSE: /(?s:.+)/ & ~(OPENING /(?s:.*)/)
"#;

pub struct Syntax {
    pub arguments_key: &'static str,
    /// Without one, a call is the whole answer.
    pub frame: Option<Frame>,
    /// Whether it comes from the template, which then also explains it to the model.
    pub is_native: bool,
}

/// The text around calls, in pieces of which any may be a special token. None has `{` or `"`.
pub struct Frame {
    /// Ends the prose.
    pub marker: &'static str,
    before: &'static [&'static str],
    between: &'static [&'static str],
    after: &'static [&'static str],
}

pub const PLAIN: Syntax = Syntax {
    arguments_key: "arguments",
    frame: None,
    is_native: false,
};

pub const LLAMA: Syntax = Syntax {
    arguments_key: "parameters",
    frame: None,
    is_native: true,
};

/// Also Hermes's.
pub const QWEN: Syntax = Syntax {
    arguments_key: "arguments",
    frame: Some(Frame {
        marker: "<tool_call>",
        before: &["\n"],
        between: &["\n", "</tool_call>", "\n", "<tool_call>", "\n"],
        after: &["\n", "</tool_call>"],
    }),
    is_native: true,
};

pub const MISTRAL: Syntax = Syntax {
    frame: Some(Frame {
        marker: "[TOOL_CALLS]",
        before: &["["],
        between: &[", "],
        after: &["]"],
    }),
    ..QWEN
};

impl Syntax {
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

    /// The Lark rules of a whole answer, all but `call`.
    pub fn rules(&self, allows_prose: bool, allows_several: bool, tokenizer: &Tokenizer) -> String {
        let start = Value::from(CALL_START);
        let Some(frame) = &self.frame else {
            return if allows_prose {
                PROSE_OR_BARE_CALL.to_owned()
            } else {
                format!("start: {start} call\n")
            };
        };
        let write = |pieces: &[&str]| {
            let terminals = pieces
                .iter()
                .map(|&piece| match tokenizer.special_id(piece) {
                    Some(id) => format!("<[{id}]>"),
                    None => Value::from(piece).to_string(),
                });
            terminals.collect::<Vec<_>>().join(" ")
        };
        let more = if allows_several {
            format!("({} {start} call)*", write(frame.between))
        } else {
            String::new()
        };
        let (before, after) = (write(frame.before), write(frame.after));
        let calls = format!("calls: {before} {start} call {more} {after}\n");
        let marker = write(&[frame.marker]);
        if !allows_prose {
            return format!("start: {marker} calls\n{calls}");
        }
        // The parser sees only text, so a marker that is spelled out must open calls as well.
        let as_token = match tokenizer.special_id(frame.marker) {
            Some(_) => format!("| PROSE? {marker} calls"),
            None => String::new(),
        };
        format!(
            "start: PROSE? | opening calls {as_token}\n\
             opening[lazy]: PROSE? {}\n\
             PROSE: /(?s:.+)/\n{calls}",
            Value::from(frame.marker)
        )
    }
}
