//! Chat templates, rendered to the same bytes as by transformers' `apply_chat_template`.

mod error;
mod jinja;
mod methods;
mod printing;

use std::collections::BTreeMap;
use std::io;

use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};

use printing::MAX_OUTPUT_BYTES;
pub use printing::dumps;

pub const DEFAULT_TEMPLATE: &str = "default";

/// A model's templates. Most have one, and a base model has none.
pub struct ChatTemplates {
    environment: Environment<'static>,
    /// A template that does not parse refuses chats, but leaves the other routes working.
    by_name: BTreeMap<String, Result<Abilities, String>>,
}

/// The parts of a conversation that a template can render. The router emulates the others.
#[derive(Clone, Copy)]
pub struct Abilities {
    pub tools: bool,
    pub tool_calls: bool,
    pub tool_results: bool,
    pub developer_role: bool,
}

pub struct Template<'a> {
    inner: minijinja::Template<'a, 'a>,
    pub abilities: Abilities,
}

impl ChatTemplates {
    /// `special_tokens` are names and texts, which every template sees as variables.
    pub(super) fn new<'a>(
        sources: &BTreeMap<String, String>,
        special_tokens: impl Iterator<Item = (&'static str, &'a str)>,
    ) -> Self {
        let mut environment = jinja::environment();
        for (name, text) in special_tokens {
            environment.add_global(name, text);
        }
        let mut by_name = BTreeMap::new();
        for (name, source) in sources {
            let abilities = (environment
                .add_template_owned(name.clone(), jinja::translate(source)))
            .and_then(|()| environment.get_template(name))
            .map(|template| Abilities::of(&template))
            .map_err(|error| format!("the model's chat template does not parse: {error}"))
            .inspect_err(|cause| tracing::warn!("Chats will be refused, because {cause}"));
            by_name.insert(name.clone(), abilities);
        }
        Self {
            environment,
            by_name,
        }
    }

    /// Whether the source of any template has this text.
    pub(super) fn any_contains(&self, text: &str) -> bool {
        (self.environment.templates()).any(|(_, template)| template.source().contains(text))
    }

    pub fn select(&self, name: Option<&str>, has_tools: bool) -> Result<Template<'_>, String> {
        let name = match name {
            Some(name) => name,
            None if has_tools && self.by_name.contains_key("tool_use") => "tool_use",
            None => DEFAULT_TEMPLATE,
        };
        let names: Vec<_> = self.by_name.keys().collect();
        match self.by_name.get(name) {
            Some(abilities) => Ok(Template {
                abilities: abilities.clone()?,
                inner: self.environment.get_template(name).map_err(describe)?,
            }),
            None if names.is_empty() => Err("the model has no chat template; use \
                /v1/completions, or add a chat_template.jinja to the model"
                .to_owned()),
            None => Err(format!(
                "`chat_template_kwargs.chat_template` must name one of the model's templates: \
                 {names:?}"
            )),
        }
    }
}

impl Abilities {
    fn of(template: &minijinja::Template) -> Self {
        let source = template.source();
        let names_role = |role| ["'", "\""].map(|quote| [quote, role, quote].concat());
        let names_role = |role| names_role(role).iter().any(|name| source.contains(name));
        // Some templates print whatever role they are given; others raise, or skip the message.
        let prints_any_role = |role| {
            let messages = [("user", "a"), ("assistant", "b"), (role, "the probe")]
                .map(|(role, content)| json!({"role": role, "content": content}));
            (template.render(Serde(json!({"messages": messages}))))
                .is_ok_and(|text| text.contains("the probe"))
        };
        Self {
            tools: template.undeclared_variables(false).contains("tools"),
            tool_calls: source.contains("tool_calls"),
            tool_results: names_role("tool") || prints_any_role("tool"),
            developer_role: names_role("developer"),
        }
    }
}

impl Template<'_> {
    pub fn source(&self) -> &str {
        self.inner.source()
    }

    /// The variables are data: nothing in them is ever parsed as a template.
    pub fn render(&self, variables: &Value) -> Result<String, String> {
        let mut output = BoundedOutput(Vec::new());
        (self.inner.render_captured_to(Serde(variables), &mut output)).map_err(describe)?;
        String::from_utf8(output.0).map_err(|error| error.to_string())
    }
}

struct BoundedOutput(Vec<u8>);

impl io::Write for BoundedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn describe(error: minijinja::Error) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel => format!(
            "rendering takes more than {} steps; send a shorter conversation",
            jinja::FUEL
        ),
        ErrorKind::WriteFailure => format!(
            "the prompt has more than {MAX_OUTPUT_BYTES} bytes; send a shorter conversation"
        ),
        _ => error.to_string(),
    }
}
