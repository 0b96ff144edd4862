//! Turns a model's syntax into the grammar of its whole turn.
//!
//! The grammar leaves thoughts and prose free. It takes over only where the model has begun a call,
//! or where the request demands a call or a format.

mod calls;
mod demanded;
mod free;
mod patterns;
mod thoughts;

use std::sync::Arc;

use super::expectation::Expectation;
use super::parser::Signature;
use super::tools::ToolConfig;
use crate::error::ValidationError;
use crate::grammar::{Budget, Grammar, LarkBuilder, Schema};
use crate::text::Tokenizer;
use calls::{CallRules, in_tool};

/// Writes one grammar.
struct Turn<'a> {
    expectation: &'a Expectation,
    tokenizer: &'a Tokenizer,
    lark: LarkBuilder,
}

/// Returns the grammar of the turn, unless it is free, and what the parser needs of the tools.
pub fn constrain(
    expectation: &Expectation,
    tools: Option<&ToolConfig>,
    format: Option<Grammar>,
    tokenizer: &Tokenizer,
) -> Result<(Option<Grammar>, Arc<[Signature]>), ValidationError> {
    let turn = || Turn {
        expectation,
        tokenizer,
        lark: LarkBuilder::default(),
    };
    let format = format.filter(|_| tools.is_none_or(|tools| tools.allows_text));
    let format = format
        .map(|format| turn().formatted(format))
        .transpose()
        .map_err(ValidationError::Grammar)?;
    let Some(tools) = tools else {
        return Ok((format, Arc::default()));
    };
    let (mut schemas, mut budget) = (Vec::new(), Budget::default());
    for tool in tools.callable() {
        let schema = tool.schema(&mut budget);
        schemas.push((
            &*tool.name,
            schema.map_err(|cause| in_tool(&tool.name, cause))?,
        ));
    }
    let with_calls = |schemas: &[(&str, Schema)]| {
        let (mut turn, syntax) = (turn(), &expectation.syntax.calls);
        let rules = CallRules::new(syntax, schemas, tools.allows_parallel, &mut turn.lark)?;
        Ok::<_, ValidationError>(match tools.allows_text && format.is_none() {
            true => turn.text_or_calls(&rules),
            false => turn.calls(&rules, format.is_some()),
        })
    };
    let mut grammar = with_calls(&schemas)?;
    // Some schemas are too costly only to llguidance, and a tool that is not strict must not fail.
    if schemas.iter().any(|(_, schema)| schema.is_lenient()) {
        let loosen = |(name, schema): &(_, Schema)| match schema.is_lenient() {
            true => (*name, schema.unconstrained()),
            false => (*name, schema.clone()),
        };
        let loose = with_calls(&Vec::from_iter(schemas.iter().map(loosen)))?;
        grammar = Grammar::OrElse(Box::new([grammar, loose]));
    }
    if let Some(format) = format {
        grammar = Grammar::AnyOf(vec![format, grammar]);
    }
    let signatures = schemas.iter().map(|(name, of)| Signature::new(name, of));
    Ok((Some(grammar), signatures.collect()))
}
