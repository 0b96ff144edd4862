//! The syntaxes that cannot be read from a template's own rendering.

use super::{Arguments, CallSyntax, Hole, Marks, Pattern, Syntax, Vocabulary};

/// Parses patterns in which `NAME` and `KEY` stand for those holes.
fn patterns(vocabulary: Vocabulary, texts: &[&str]) -> Vec<Pattern> {
    let parse = |text: &&str| {
        let text = text.replace("NAME", Hole::Name.placeholder());
        vocabulary.parse(&text.replace("KEY", Hole::Key.placeholder()))
    };
    texts.iter().map(parse).collect()
}

fn pattern(vocabulary: Vocabulary, text: &str) -> Pattern {
    patterns(vocabulary, &[text]).remove(0)
}

fn json_calls(vocabulary: Vocabulary, first: &[&str], next: &[&str], last: &str) -> CallSyntax {
    CallSyntax {
        first: patterns(vocabulary, first),
        variants: Vec::new(),
        next: patterns(vocabulary, next),
        last: patterns(vocabulary, &[last]),
        num_trailing_spaces: 0,
        arguments: Arguments::Json,
    }
}

/// The syntax that the router teaches to a model whose template has none.
pub fn plain_calls(vocabulary: Vocabulary) -> CallSyntax {
    let calls = json_calls(vocabulary, &[r#"{"name": "NAME", "arguments":"#], &[], "}");
    with_bare_json_variants(calls, vocabulary)
}

/// Adds the other ways in which models begin a call that is bare JSON, as Llama 3's are.
pub fn with_bare_json_variants(mut calls: CallSyntax, vocabulary: Vocabulary) -> CallSyntax {
    const INDENT: &str = "\n        ";
    let Some(fields) = calls.first[0]
        .to_string()
        .trim()
        .strip_prefix('{')
        .map(str::to_owned)
    else {
        return calls;
    };
    let has_python_tag = vocabulary.0.special_id("<|python_tag|>").is_some()
        || vocabulary.0.chat_templates.any_contains("<|python_tag|>");
    let fields = fields.replace(", ", &format!(",{INDENT}"));
    let swapped = match fields.contains("\"arguments\"") {
        true => fields.replace("\"arguments\"", "\"parameters\""),
        false => fields.replace("\"parameters\"", "\"arguments\""),
    };
    let typed = format!("\"type\": \"function\",{INDENT}{fields}");
    for fields in [fields, swapped, typed] {
        let variant = format!("{{{INDENT}{fields}");
        calls.variants.push(vocabulary.parse(&variant));
        if has_python_tag {
            calls
                .variants
                .push(vocabulary.parse(&format!("<|python_tag|>{variant}")));
        }
    }
    calls
}

/// The syntax of a template that lists tools, but leaves earlier calls to the message's text.
/// `prompt` is its rendering with tools.
pub fn taught_calls(vocabulary: Vocabulary, prompt: &str) -> Option<CallSyntax> {
    if prompt.contains("<tool_call>") {
        // Hermes' syntax, which SmolLM3 uses.
        let first = "<tool_call>\n{\"name\": \"NAME\", \"arguments\":";
        let next = format!("}}\n</tool_call>\n{first}");
        Some(json_calls(
            vocabulary,
            &[first],
            &[&next],
            "}\n</tool_call>",
        ))
    } else if prompt.contains("<|tool_call|>") {
        // Granite 3.
        let first = r#"<|tool_call|>[{"name": "NAME", "arguments":"#;
        let next = r#"}, {"name": "NAME", "arguments":"#;
        Some(json_calls(vocabulary, &[first], &[next], "}]"))
    } else if prompt.contains("<|tool_list_start|>") {
        // LFM2.
        let (first, last) = ("<|tool_call_start|>[NAME(", ")]<|tool_call_end|>");
        Some(CallSyntax {
            arguments: Arguments::Literals {
                separator: pattern(vocabulary, ","),
                key: pattern(vocabulary, " KEY="),
                quote: None,
            },
            ..json_calls(vocabulary, &[first], &["), NAME("], last)
        })
    } else {
        None
    }
}

/// gpt-oss's Harmony. The model orders a message's header in more ways than the template does.
pub fn harmony(vocabulary: Vocabulary) -> Syntax {
    let pattern = |text| pattern(vocabulary, text);
    let mut headers = Vec::new();
    for recipient_and_channel in [
        "<|channel|>commentary to=functions.NAME",
        " to=functions.NAME<|channel|>commentary",
        "<|channel|>analysis to=functions.NAME",
    ] {
        for kind in [" <|constrain|>json", " json", ""] {
            headers.push(format!("{recipient_and_channel}{kind}<|message|>"));
        }
    }
    let first = Vec::from_iter(headers.iter().map(String::as_str));
    let next_message = "<|end|><|start|>assistant";
    let next = Vec::from_iter(first.iter().map(|header| format!("{next_message}{header}")));
    let next = Vec::from_iter(next.iter().map(String::as_str));
    let ends = pattern("<|return|><|call|>");
    Syntax {
        thought: Some(Marks {
            open: pattern("<|channel|>analysis<|message|>"),
            close: pattern(next_message),
        }),
        text: Marks {
            open: pattern("<|channel|>final<|message|>"),
            close: Pattern::default(),
        },
        // The model announces its calls to the user in the commentary channel.
        text_variants: vec![
            pattern("<|channel|>commentary<|message|>"),
            pattern("<|channel|>final <|constrain|>json<|message|>"),
        ],
        text_to_calls: pattern(next_message),
        calls: json_calls(vocabulary, &first, &next, ""),
        end_of_turn: ends.iter().filter_map(|end| vocabulary.id(end)).collect(),
    }
}
