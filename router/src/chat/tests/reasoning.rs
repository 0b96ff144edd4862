use serde_json::json;

use super::families::{HEADER, TAGGED_JSON};
use super::model::{MARKER_KINDS, Model};
use super::*;
use crate::chat::budget::ThinkingBudget;
use crate::chat::{Effort, ReasoningConfig};

/// A model whose prompt ends with `prefill`.
fn prefilled(prefill: &str, kind: Option<bool>) -> Model {
    let template = TAGGED_JSON.template();
    let (before, after) = template.rsplit_once(HEADER).unwrap();
    let markers = kind
        .iter()
        .flat_map(|&special| TAGGED_JSON.markers.iter().map(move |of| (*of, special)));
    Model::new(&format!("{before}{HEADER}{prefill}{after}"), markers)
}

fn with_effort(effort: Effort) -> Conversation {
    Conversation {
        reasoning: ReasoningConfig {
            effort: Some(effort),
            ..ReasoningConfig::default()
        },
        ..question(None)
    }
}

#[test]
fn a_call_inside_a_thought_that_the_prompt_opened_is_part_of_the_thought() {
    for kind in MARKER_KINDS {
        let model = prefilled("<think>\n", kind);
        let call = model.turn(assistant("", "", &[("put_off", json!({}))]));
        let output = format!("Or <call> not JSON?\n</think>\n{call}");
        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            let request = model.request(question(tools(choice, true)));
            let parsed = request.parse(&output, &[1]);
            assert!(request.allows(&output), "{kind:?}");
            // A special token has no text.
            let marker = if kind == Some(true) { "" } else { "<call>" };
            assert_eq!(parsed.thought, format!("Or {marker} not JSON?"));
            assert_eq!(parsed.json_calls(), [("put_off", json!({}))]);
        }
    }
}

#[test]
fn an_inline_thought_stays_in_the_text_as_the_model_wrote_it() {
    let model = Model::of(&TAGGED_JSON, Some(false));
    let mut conversation = question(tools(ToolChoice::Auto, true));
    conversation.reasoning.is_inline = true;
    let output = model.turn(assistant("A <call>?", "Wait.", &[("put_off", json!({}))]));
    let parsed = model.request(conversation).parse(&output, &[1]);
    assert_eq!(parsed.text, "<think>\nA <call>?\n</think>\n\nWait.");
    assert_eq!((&*parsed.thought, parsed.calls.len()), ("", 1));
}

#[test]
fn a_continued_message_goes_on_in_its_thought_or_its_text() {
    let model = Model::of(&TAGGED_JSON, None);
    for (begun, thought, text) in [
        ("<think>So", " a", "b"),
        ("<think>So</think>Well", "", " a</think>b"),
    ] {
        let mut conversation = question(None);
        conversation.messages.push(Message::new("assistant", begun));
        let parsed = model.request(conversation).parse(" a</think>b", &[1]);
        assert_eq!((&*parsed.thought, &*parsed.text), (thought, text));
    }
}

#[test]
fn a_switch_that_adds_to_the_question_does_not_hide_the_marks() {
    let question_end = "{% else %}{{ m.content }}";
    let switch = format!("{question_end}{{{{ '/nothink' if enable_thinking is false }}}}");
    let model = Model::new(&TAGGED_JSON.template().replace(question_end, &switch), []);
    let parsed = model
        .request(question(None))
        .parse("<think>Hm.</think>Yes.", &[1]);
    assert_eq!((&*parsed.thought, &*parsed.text), ("Hm.", "Yes."));
}

#[test]
fn an_effort_reaches_the_template_in_the_form_that_it_reads() {
    let switch = "<think>{{ '</think>' if enable_thinking is false }}";
    let levels = "{% if reasoning_effort is defined and reasoning_effort not in ['low', 'xhigh'] %}\
                  {{ raise_exception('no') }}{% endif %}[{{ reasoning_effort }}]";
    for (prefill, effort, ending, budget) in [
        (switch, Effort::None, "<think></think>", Some(0)),
        (switch, Effort::Low, "<think>", Some(1024)),
        ("<think>", Effort::None, "<think>\n</think>", Some(0)),
        (levels, Effort::Minimal, "[low]", None),
        (levels, Effort::High, "[xhigh]", None),
    ] {
        let model = prefilled(prefill, None);
        let prompt = prompt(&with_effort(effort), &model.tokenizer).input.text;
        assert_eq!(prompt.rsplit_once(HEADER).unwrap().1, ending);
        assert_eq!(model.capabilities.reasoning.budget(effort), budget);
    }
}

#[test]
fn a_budget_closes_the_thought_between_characters_and_then_leaves_the_model_free() {
    for kind in MARKER_KINDS {
        let model = prefilled("<think>", kind);
        let (tokenizer, request) = (&model.tokenizer, model.request(question(None)));
        let budget = ThinkingBudget::new(4, &request.expectation, tokenizer)
            .unwrap()
            .unwrap();
        let mut constraint = budget.around(None);
        // The fourth token is the first byte of a character.
        let mut wanted = tokenizer
            .encode_bare("xyzé!")
            .unwrap()
            .into_iter()
            .peekable();
        let (mut bytes, mut last) = (Vec::new(), None);
        while wanted.peek().is_some() {
            let mask = constraint.allowed_after(last.as_slice()).unwrap();
            let forced =
                (0..mask.len() as u32 * 8).find(|id| mask[*id as usize / 8] >> (id % 8) & 1 == 1);
            last = forced.or_else(|| wanted.next());
            bytes.extend(tokenizer.bytes(last.unwrap()));
        }
        assert_eq!(String::from_utf8(bytes).unwrap(), "xyzé\n</think>!");
    }
}
