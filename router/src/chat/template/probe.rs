//! Renders made-up conversations, whose texts are the placeholders of holes.

use serde_json::{Map, Value, json};

use super::input::{InputFormat, ThoughtInput};
use crate::chat::syntax::{Hole, Pattern, Syntax, Vocabulary};
use crate::chat::{Message, ToolCall};
use crate::text::Template;

const QUESTION: &str = "zqquestion";
/// The user's next message, or a call's result.
pub const REPLY: &str = "zqreply";

pub struct Probe<'a> {
    pub template: &'a Template<'a>,
    pub vocabulary: Vocabulary<'a>,
    pub input: InputFormat,
    /// These switch thinking on, since some templates write thoughts only then.
    pub variables: Map<String, Value>,
}

/// The assistant's message, with a placeholder in each of these holes, and a call for each of
/// these arguments.
pub fn assistant(holes: &[Hole], arguments: &[Value]) -> Message {
    let text = |hole: Hole| holes.contains(&hole).then(|| hole.placeholder().to_owned());
    let call = |arguments: &Value| ToolCall {
        id: Some(Hole::Id.placeholder().to_owned()),
        name: Hole::Name.placeholder().to_owned(),
        arguments: arguments.clone(),
    };
    Message {
        content: text(Hole::Text),
        reasoning: text(Hole::Thought),
        tool_calls: arguments.iter().map(call).collect(),
        ..Message::new("assistant", "")
    }
}

/// Arguments with this one value.
pub fn argument(value: impl Into<Value>) -> Value {
    json!({Hole::Key.placeholder(): value.into()})
}

pub fn string_argument() -> Value {
    argument(Hole::Value.placeholder())
}

pub fn user_reply() -> Message {
    Message::new("user", REPLY)
}

pub fn result() -> Message {
    Message {
        name: Some(Hole::Name.placeholder().to_owned()),
        tool_call_id: Some(Hole::Id.placeholder().to_owned()),
        ..Message::new("tool", REPLY)
    }
}

impl<'a> Probe<'a> {
    pub fn new(template: &'a Template<'a>, vocabulary: Vocabulary<'a>) -> Self {
        let mut probe = Self {
            template,
            vocabulary,
            input: InputFormat::default(),
            variables: Map::new(),
        };
        if probe.generation_prompt(&Map::new()).is_none() {
            probe.input.content_parts = true;
            probe.input.content_parts = probe.generation_prompt(&Map::new()).is_some();
        }
        probe
    }

    /// The prompt for a question alone, or `None` if the template refuses these variables.
    pub fn prompt(&self, variables: &Map<String, Value>) -> Option<String> {
        self.render(&[], variables)
    }

    /// What follows the question in that prompt.
    pub fn generation_prompt(&self, variables: &Map<String, Value>) -> Option<Pattern> {
        let prompt = self.prompt(variables)?;
        Some(self.vocabulary.parse(prompt.rsplit_once(QUESTION)?.1))
    }

    /// What follows the question when these messages do.
    pub fn turn_text(&self, messages: &[Message]) -> Option<String> {
        let text = self.render(messages, &self.variables)?;
        Some(text.rsplit_once(QUESTION)?.1.to_owned())
    }

    pub fn turn(&self, messages: &[Message]) -> Option<Pattern> {
        Some(self.vocabulary.parse(&self.turn_text(messages)?))
    }

    fn render(&self, replies: &[Message], variables: &Map<String, Value>) -> Option<String> {
        let property = json!({"type": "string", "description": "A value."});
        let parameters = json!({"type": "object", "properties": {"a": property}, "required": []});
        let name = Hole::Name.placeholder();
        let function = json!({"name": name, "description": "A tool.", "parameters": parameters});
        let messages = [&[Message::new("user", QUESTION)], replies].concat();

        let mut variables = Value::from(variables.clone());
        variables["messages"] = self.input.messages(&messages);
        variables["add_generation_prompt"] = replies.is_empty().into();
        variables["documents"] = Value::Null;
        let tools = json!([{"type": "function", "function": function}]);
        [tools, Value::Null].into_iter().find_map(|tools| {
            variables["tools"] = tools;
            self.template.render(&variables).ok()
        })
    }

    fn writes(&self, messages: &[Message], hole: Hole) -> bool {
        (self.turn_text(messages)).is_some_and(|text| text.contains(hole.placeholder()))
    }

    /// Finds an input in which the template writes calls, and returns whether there is one.
    pub fn find_call_input(&mut self) -> bool {
        let answer = [assistant(&[Hole::Text], &[])];
        let call = [assistant(&[], &[string_argument()])];
        self.input.requires_thought = !self.writes(&answer, Hole::Text);
        for (null_content, string_arguments) in
            [(false, false), (false, true), (true, false), (true, true)]
        {
            (self.input.null_content, self.input.string_arguments) =
                (null_content, string_arguments);
            // A template that expects a string may print an object as Python would.
            let python_dict = format!("{{'{}'", Hole::Key.placeholder());
            let text = self.turn_text(&call).unwrap_or_default();
            if text.contains(Hole::Value.placeholder()) && !text.contains(&python_dict) {
                return true;
            }
        }
        (self.input.null_content, self.input.string_arguments) = (false, false);
        false
    }

    /// Whether the template writes a thought before text, or at least before a call.
    fn writes_thoughts(&self) -> bool {
        [
            assistant(&[Hole::Thought, Hole::Text], &[]),
            assistant(&[Hole::Thought], &[string_argument()]),
        ]
        .into_iter()
        .any(|message| self.writes(&[message], Hole::Thought))
    }

    pub fn find_thought_input(&mut self) {
        if !self.writes_thoughts() && self.template.quotes("thinking") {
            self.input.thoughts = ThoughtInput::Part;
            // A template that expects text may print the list itself.
            let text = self.turn_text(&[assistant(&[Hole::Thought, Hole::Text], &[])]);
            if !self.writes_thoughts() || text.is_some_and(|text| text.contains("type")) {
                self.input.thoughts = ThoughtInput::Field;
            }
        }
    }

    /// A template with no place for thoughts gets them in the content, unless it cuts them out.
    pub fn find_inline_thoughts(&mut self, syntax: &Syntax) {
        let Some(marks) = syntax.thought.clone().filter(|_| !self.writes_thoughts()) else {
            return;
        };
        self.input.thoughts = ThoughtInput::Inline(marks);
        let history = [assistant(&[Hole::Thought, Hole::Text], &[]), user_reply()];
        let text = self.render(&history, &self.variables).unwrap_or_default();
        if !text.contains(Hole::Thought.placeholder()) {
            self.input.thoughts = ThoughtInput::Field;
        }
    }
}
