//! Makes minijinja behave like the Jinja environment of transformers.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, State, Value};

use super::error::invalid;
use super::{methods, printing};

/// Bounds the work of one rendering. A unit is one instruction, or 64 bytes of a string built.
pub const FUEL: u64 = 10_000_000;

pub fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let mut syntax = SyntaxConfig::builder();
    let syntax = syntax.trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the default ones"));
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    // Debug information would copy the messages into errors.
    environment.set_debug(false);

    minijinja_contrib::add_to_environment(&mut environment);
    environment.set_unknown_method_callback(methods::call);
    environment.set_formatter(|output, state, value| match value.as_str() {
        Some(text) => Ok(output.write_str(text)?),
        None => Ok(output.write_str(&printing::to_str(state, value)?)?),
    });
    environment.add_filter("string", printing::to_str);
    environment.add_filter("tojson", printing::to_json);
    environment.add_filter("trim", trim);
    environment.add_filter("e", escape);
    environment.add_filter("escape", escape);
    environment.add_test("iterable", is_iterable);
    environment.add_test("sequence", is_iterable);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment
}

/// Jinja reads any line ending as `\n`. transformers' `generation` block only marks text for
/// training, so it becomes a `with` block, which has the same scope and whitespace rules.
pub fn translate(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let tags = source.split("{%").map(|rest| {
        let inside = rest.split_once("%}").map_or("", |(inside, _)| inside);
        match inside.trim_matches(['-', '+']).trim() {
            "generation" | "endgeneration" => rest.replacen("generation", "with", 1),
            _ => rest.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}

fn trim(state: &State, value: &Value, characters: Option<&str>) -> Result<String, Error> {
    let text = printing::to_str(state, value)?;
    Ok(text.trim_matches(methods::among(characters)).to_owned())
}

fn escape(state: &State, value: &Value) -> Result<String, Error> {
    let entities = [
        ('&', "&amp;"),
        ('<', "&lt;"),
        ('>', "&gt;"),
        ('\'', "&#39;"),
        ('"', "&#34;"),
    ];
    let replace = |text: String, (character, entity)| text.replace(character, entity);
    Ok(entities
        .into_iter()
        .fold(printing::to_str(state, value)?, replace))
}

/// In Python a string and a dict are sequences, and `None` is not iterable.
fn is_iterable(value: &Value) -> bool {
    use ValueKind::*;
    matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
}

fn raise_exception(message: &Value) -> Result<Value, Error> {
    Err(invalid(message.to_string()))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
        .map_err(|error| invalid(error.to_string()))
}
