//! Chat templates, rendered to the same bytes as by transformers' `apply_chat_template`.

mod error;
mod jinja;
mod methods;
mod printing;

use std::collections::BTreeMap;
use std::io;

use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::Value;

use printing::MAX_OUTPUT_BYTES;
pub use printing::dumps;

pub const DEFAULT_TEMPLATE: &str = "default";

/// A model's templates. Most have one, and a base model has none.
pub struct ChatTemplates {
    environment: Environment<'static>,
    /// A template that does not parse refuses chats, but leaves the other routes working.
    by_name: BTreeMap<String, Result<(), String>>,
}

pub struct Template<'a>(minijinja::Template<'a, 'a>);

#[derive(Debug)]
pub struct RenderError {
    pub message: String,
    /// Whether the conversation is too large, rather than of a shape that the template refuses.
    pub is_too_large: bool,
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
            let parsed = (environment.add_template_owned(name.clone(), jinja::translate(source)))
                .map_err(|error| format!("the model's chat template does not parse: {error}"))
                .inspect_err(|cause| tracing::warn!("Chats will be refused, because {cause}"));
            by_name.insert(name.clone(), parsed);
        }
        Self {
            environment,
            by_name,
        }
    }

    /// The templates that parse.
    pub fn all(&self) -> impl Iterator<Item = Template<'_>> {
        self.environment
            .templates()
            .map(|(_, inner)| Template(inner))
    }

    /// Whether the source of any template has this text.
    pub fn any_contains(&self, text: &str) -> bool {
        self.all().any(|template| template.source().contains(text))
    }

    pub fn select(&self, name: Option<&str>, has_tools: bool) -> Result<Template<'_>, String> {
        let name = match name {
            Some(name) => name,
            None if has_tools && self.by_name.contains_key("tool_use") => "tool_use",
            None => DEFAULT_TEMPLATE,
        };
        let names: Vec<_> = self.by_name.keys().collect();
        match self.by_name.get(name) {
            Some(Err(cause)) => Err(cause.clone()),
            Some(Ok(())) => Ok(Template(
                self.environment.get_template(name).map_err(describe)?,
            )),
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

impl Template<'_> {
    pub fn name(&self) -> &str {
        self.0.name()
    }

    pub fn source(&self) -> &str {
        self.0.source()
    }

    /// Whether the source has this word as a string literal.
    pub fn quotes(&self, word: &str) -> bool {
        (["'", "\""].iter()).any(|quote| self.source().contains(&[quote, word, quote].concat()))
    }

    /// The variables are data: nothing in them is ever parsed as a template.
    pub fn render(&self, variables: &Value) -> Result<String, RenderError> {
        let mut output = BoundedOutput(Vec::new());
        (self.0.render_captured_to(Serde(variables), &mut output)).map_err(|error| {
            RenderError {
                is_too_large: matches!(
                    error.kind(),
                    ErrorKind::OutOfFuel | ErrorKind::WriteFailure
                ),
                message: describe(error),
            }
        })?;
        Ok(String::from_utf8(output.0).expect("a template writes only strings"))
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
