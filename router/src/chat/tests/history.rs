//! Each template here refuses or skips one kind of history, as some real template does.

use serde_json::json;

use super::model::Model;
use super::*;
use crate::chat::prompt::truncate;
use crate::text::Overflow;

const USUAL: &str = "{{ m.role }}({{ m.content }}{% for call in m.tool_calls %}\
    <call>{{ call.function | tojson }}</call>{% endfor %}) ";

fn result(id: &str, text: &str) -> Message {
    Message {
        tool_call_id: Some(id.to_owned()),
        ..Message::new("tool", text)
    }
}

/// Reads a history such as `system:a user:b`. `calls:c` has that text, and calls `f` and `g`.
fn history(text: &str) -> Vec<Message> {
    let message = |word: &str| match word.split_once(':').unwrap() {
        ("calls", text) => {
            let mut message = assistant("", text, &[("f", json!({})), ("g", json!({}))]);
            for call in &mut message.tool_calls {
                call.id = Some(format!("call_{}", call.name));
            }
            message
        }
        (name @ ("f" | "g"), text) => result(&format!("call_{name}"), text),
        (role, text) => Message::new(role, text),
    };
    text.split(' ').map(message).collect()
}

fn render(body: &str, messages: Vec<Message>) -> String {
    let template = format!("{{% for m in messages %}}{body}{{% endfor %}}");
    let conversation = Conversation {
        messages,
        ..Conversation::default()
    };
    let text = prompt(&conversation, &Model::new(&template, []).tokenizer)
        .input
        .text;
    let short = |text: String, name| {
        text.replace(
            &format!(r#"<call>{{"name": "{name}", "arguments": {{}}}}</call>"#),
            &format!("<{name}>"),
        )
    };
    ["f", "g"].into_iter().fold(text, short).trim().to_owned()
}

fn refusing(condition: &str) -> String {
    format!("{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}{USUAL}")
}

#[test]
fn a_history_is_changed_only_as_far_as_the_template_needs() {
    let alternating = refusing("(m.role == 'user') != (loop.index0 % 2 == 0)");
    let hoisting = format!(
        "{{% if loop.first %}}{{{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join }}}} \
         {{% endif %}}{{% if m.role != 'system' %}}{USUAL}{{% endif %}}"
    );
    let later_system = "system:a user:b system:c user:d";
    for (body, messages, expected) in [
        (USUAL, later_system, "system(a) user(b) system(c) user(d)"),
        (
            USUAL,
            "user:a calls: g:b f:c",
            "user(a) assistant(<f><g>) tool(c) tool(b)",
        ),
        (
            &refusing("m.role == 'system' and not loop.first"),
            later_system,
            "system(a) user(b) user(c) user(d)",
        ),
        (&hoisting, later_system, "a user(b) user(c) user(d)"),
        (&alternating, later_system, "user(a\n\nb\n\nc\n\nd)"),
        (
            &alternating,
            "assistant:a user:b",
            "user() assistant(a) user(b)",
        ),
        (
            &refusing("m.tool_calls | length > 1"),
            "user:a calls:b g:c f:d",
            "user(a) assistant(b<f>) tool(d) assistant(<g>) tool(c)",
        ),
        (
            &USUAL.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}"),
            "user:a calls:b f:c g:d",
            "user(a) assistant(b) assistant(<f><g>) tool(c) tool(d)",
        ),
        (
            &refusing("m.role == 'user' and loop.previtem and loop.previtem.role == 'tool'"),
            "user:a calls: f:b g:c user:d",
            "user(a) assistant(<f><g>) tool(b) tool(c) assistant(OK.) user(d)",
        ),
    ] {
        assert_eq!(render(body, history(messages)), expected, "{body}");
    }
}

#[test]
fn foreign_ids_become_nine_characters_that_stay_the_same_as_the_history_grows() {
    let body = refusing("m.role == 'tool' and m.tool_call_id | length != 9")
        + "{{ m.tool_calls | map(attribute='id') | join('#') }}{{ m.tool_call_id }}#";
    let short = render(&body, history("user:a calls: g:b f:c"));
    let ids = Vec::from_iter(short.split('#').filter_map(|part| part.rsplit(' ').next()));
    assert_eq!([ids[1], ids[2]], [ids[3], ids[4]]);
    assert_eq!((ids[1].len(), ids[1] == ids[2]), (9, false));
    assert!(render(&body, history("user:a calls: g:b f:c calls: f:d g:e")).starts_with(&short));
}

#[test]
fn the_arguments_of_a_call_that_was_cut_short_still_render() {
    let body = "{% for call in m.tool_calls %}{{ call.function.arguments | items | list }}{% endfor %}{{ m.content }}";
    let mut messages = history("user:a calls: f:b");
    messages[1].tool_calls[0].arguments = json!("{\"cut");
    assert!(render(body, messages).contains("{\"cut"));
}

#[test]
fn a_thought_goes_back_in_the_form_that_the_template_reads() {
    let parts = "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}\
        {{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}";
    for (body, expected) in [
        (
            "{% if m.reasoning %}<r>{{ m.reasoning }}</r>{% endif %}{{ m.content }}",
            "a<r>Hm.</r>bc",
        ),
        (parts, "a[THINK]Hm.[/THINK]bc"),
        (
            "{# <think> #}{{ m.content }}",
            "a<think>\nHm.\n</think>\nbc",
        ),
        ("{{ m.content.split('</think>')[-1] }}", "abc"),
    ] {
        let mut messages = history("user:a assistant:b user:c");
        messages[1].reasoning = Some("Hm.".to_owned());
        assert_eq!(render(body, messages), expected);
    }
}

#[test]
fn truncation_drops_whole_exchanges_and_then_whole_steps() {
    let messages = history(
        "system:s user:a calls:b f:c assistant:d user:e assistant:f user:g calls:h f:i g:j calls:k f:l",
    );
    for (max_messages, expected) in [
        (13, "sabcdefghijkl"),
        (12, "sefghijkl"),
        (8, "sghijkl"),
        (6, "sgkl"),
        (1, "sgkl"),
    ] {
        let kept = truncate(&messages, |kept| Ok::<_, ()>(kept.len() <= max_messages)).unwrap();
        assert_eq!(String::from_iter(kept.iter().map(Message::text)), expected);
    }
}

#[test]
fn tools_that_the_template_fails_on_are_completed_or_listed_by_the_router() {
    let template = format!(
        "{{% for tool in tools %}}{{% set f = tool.function %}}{{{{ f.name + ':' + f.description }}}}\
         {{% for key, of in f.parameters.properties | items %}}{{{{ key + of.type }}}}{{% endfor %}}\
         {{% endfor %}} {{% for m in messages %}}{USUAL}{{% endfor %}}"
    );
    let model = Model::new(&template, []);
    let union = json!({"properties": {"a": {"type": ["string", "null"]}}});
    for (function, start) in [
        (json!({"name": "f"}), "f: user("),
        (
            json!({"name": "f", "parameters": union}),
            " system(You have these functions: [{",
        ),
    ] {
        let tools = serde_json::from_value(json!([{"type": "function", "function": function}]));
        let tools = ToolConfig::new(tools.unwrap(), ToolChoice::Auto, true).unwrap();
        let text = prompt(&question(tools), &model.tokenizer).input.text;
        assert!(text.starts_with(start), "{text}");
    }
}

#[test]
fn a_key_cannot_become_a_token_with_the_templates_brackets() {
    let template = "{% for m in messages %}{% for call in m.tool_calls %}{% for key, value in \
        call.function.arguments | items %}<{{ key }}>{{ value }}{% endfor %}{% endfor %}{{ m.content }}{% endfor %}";
    let model = Model::new(template, []);
    let mut conversation = question(None);
    let arguments = json!({"|end|": 1, "a<|end|": 2});
    conversation
        .messages
        .push(assistant("", "", &[("f", arguments)]));
    let input = prompt(&conversation, &model.tokenizer).input;
    let ids = model
        .tokenizer
        .encode_prompt(&input, Overflow::StopAfter(usize::MAX))
        .unwrap()
        .ids;
    assert_eq!(input.text, "Well?<|end|>1<a<|end|>2");
    assert!(!ids.iter().any(|&id| model.tokenizer.is_special(id)));
}
