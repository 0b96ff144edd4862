//! Writes a grammar in llguidance's dialect of Lark, one definition at a time.
//!
//! llguidance can compile a JSON Schema itself, but only to JSON, with keys in the schema's order.

mod any_order;
mod escapes;
mod numbers;
mod strings;
mod value;

use indexmap::IndexMap;
use llguidance::regex_to_lark;
use serde_json::Value;

use super::Grammar;
use super::fallback::Mode;
use super::limits::{MAX_GRAMMAR_BYTES, MAX_LARK_BYTES, MAX_SYMBOLS, check_regex, check_size};
use super::schema::{Count, Schema};
pub(super) use strings::raw_text;

/// How values are written.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Notation {
    Json,
    /// JSON, and also `True`, `False`, `None` and Python's strings.
    Python,
    /// `{key:QUOTEtextQUOTE}`: keys need no quotes, and strings have no escapes.
    Gemma {
        quote: Quote,
    },
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Quote {
    /// A special token.
    Token(u32),
    Text(String),
}

#[derive(Default)]
pub struct LarkBuilder {
    /// The name of each definition ends in its index, so equal ones share a name. The values are
    /// the lines of the rules that were declared first and defined later.
    definitions: IndexMap<Definition, String>,
    size: Size,
    characters: strings::CharacterCache,
}

#[derive(PartialEq, Eq, Hash)]
enum Definition {
    Rule(String),
    LazyRule(String),
    Terminal(String),
    Declared(usize),
    /// All schemas share this rule, which is declared too.
    AnyValue(Notation),
}

#[derive(Clone, Copy, Default)]
struct Size {
    bytes: usize,
    /// An estimate from above.
    symbols: usize,
}

impl LarkBuilder {
    /// Defines a rule, and returns its name.
    pub fn rule(&mut self, body: String) -> String {
        format!("r{}", self.add(Definition::Rule(body)))
    }

    /// Defines a rule that is one lexeme, and ends at its shortest match.
    pub fn lazy_rule(&mut self, body: String) -> String {
        format!("r{}", self.add(Definition::LazyRule(body)))
    }

    /// Defines a terminal, and returns its name.
    pub fn terminal(&mut self, body: String) -> String {
        format!("T{}", self.add(Definition::Terminal(body)))
    }

    /// A rule for a client's regular expression or schema.
    pub fn embed(&mut self, grammar: &Grammar) -> Result<String, String> {
        match grammar {
            Grammar::Regex(regex) => Ok(self.rule(client_regex(regex)?)),
            Grammar::JsonSchema(json) => self.value(&Schema::parse(json)?, &Notation::Json),
            Grammar::Lark(_) | Grammar::AnyOf(_) | Grammar::OrElse(_) => {
                Err("only a regular expression or a schema can be part of a grammar".to_owned())
            }
        }
    }

    /// Returns the rule that `write` makes for `schema`. If the grammar gets too large, a strict
    /// schema gives an error, and a lenient one the rule for any value of its types.
    pub fn within_limits(
        &mut self,
        schema: &Schema,
        write: impl Fn(&mut Self, &Schema) -> Result<String, String>,
    ) -> Result<String, String> {
        let (num_definitions, size) = (self.definitions.len(), self.size);
        let rule = write(self, schema).and_then(|rule| self.check_size(schema).map(|()| rule));
        let what = "a schema that does not fit in one grammar with the others";
        if let Some(rule) = schema.mode.tolerate(rule, what)? {
            return Ok(rule);
        }
        self.definitions.truncate(num_definitions);
        self.size = size;
        // It may name terminals that are now gone.
        self.characters.clear();
        write(self, &schema.unconstrained())
    }

    /// `start` is the Lark expression for a whole output.
    pub fn finish(self, start: &str) -> Grammar {
        Grammar::Lark(self.source(start))
    }

    pub(super) fn source(self, start: &str) -> String {
        let mut source = format!("start: {start}\n");
        for (index, (definition, line)) in self.definitions.into_iter().enumerate() {
            source += &match definition {
                Definition::Rule(body) => format!("r{index}: {body}\n"),
                Definition::LazyRule(body) => format!("r{index}[lazy]: {body}\n"),
                Definition::Terminal(body) => format!("T{index}: {body}\n"),
                Definition::Declared(_) | Definition::AnyValue(_) => line,
            };
        }
        source
    }

    fn add(&mut self, definition: Definition) -> usize {
        if let Some(index) = self.definitions.get_index_of(&definition) {
            return index;
        }
        match &definition {
            Definition::Rule(body) => self.size.add(body, 1 + num_symbols(body)),
            Definition::LazyRule(body) => self.size.add(body, 1),
            Definition::Terminal(body) => self.size.add(body, 0),
            Definition::Declared(_) | Definition::AnyValue(_) => {}
        }
        self.definitions.insert_full(definition, String::new()).0
    }

    /// Names a rule, so that its own parts can refer to it. [`Self::define`] gives it a body.
    fn declare(&mut self) -> Declared {
        Declared(self.add(Definition::Declared(self.definitions.len())))
    }

    /// `parameter` is `::_` for a rule with a parameter, and otherwise empty.
    fn define(&mut self, rule: Declared, parameter: &str, body: &str) {
        self.size.add(body, 1 + body.matches('(').count().min(2));
        self.definitions[rule.0] = format!("{rule}{parameter}: {body}\n");
    }

    /// A rule for one lexeme. Each mention of a terminal in a rule would be a symbol of its own.
    fn lexeme(&mut self, body: String) -> String {
        let terminal = self.terminal(body);
        self.rule(terminal)
    }

    /// Lenient schemas leave room for strict ones, and both leave room for the rules around them.
    fn check_size(&self, schema: &Schema) -> Result<(), String> {
        let percentage = match schema.mode {
            _ if schema.is_unconstrained() => return Ok(()),
            Mode::Lenient => 70,
            Mode::Strict => 98,
        };
        let [bytes, symbols] = [MAX_LARK_BYTES, MAX_SYMBOLS].map(|max| max * percentage / 100);
        match self.size.bytes <= bytes && self.size.symbols <= symbols {
            true => Ok(()),
            false => Err(format!(
                "the grammar needs more than {bytes} bytes or {symbols} symbols; \
                 send fewer or smaller schemas"
            )),
        }
    }
}

impl Size {
    fn add(&mut self, body: &str, symbols: usize) {
        self.bytes += "r00000[lazy]: \n".len() + body.len();
        self.symbols += symbols;
    }
}

/// Each terminal and group in a rule's body is a symbol, and a repetition with bounds is many.
fn num_symbols(body: &str) -> usize {
    let words = body
        .split(' ')
        .filter(|word| !word.is_empty() && *word != "|");
    let symbols = words.map(|word| match word.chars().last() {
        Some('}') => 40,
        Some('*' | '+' | '?') => 2,
        _ => usize::from(!word.starts_with('r')),
    });
    symbols.sum()
}

#[derive(Clone, Copy)]
struct Declared(usize);

impl std::fmt::Display for Declared {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "r{}", self.0)
    }
}

/// Lark's strings are JSON's, except that DEL must be escaped too.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

fn regex(regex: &str) -> String {
    format!("/{}/", regex_to_lark(regex, ""))
}

/// `atom` is a name, or an expression in parentheses.
fn repeat(atom: &str, count: Count) -> String {
    match (count.min, count.max) {
        (_, Some(0)) => literal(""),
        (0, None) => format!("{atom}*"),
        (min, None) => format!("{atom}{{{min},}}"),
        (min, Some(max)) => format!("{atom}{{{min},{max}}}"),
    }
}

fn client_regex(regex: &str) -> Result<String, String> {
    check_size(regex.len(), MAX_GRAMMAR_BYTES)?;
    check_regex(regex)?;
    let trailing_backslashes = regex.len() - regex.trim_end_matches('\\').len();
    if regex.is_empty() {
        Err("the regular expression is empty".to_owned())
    } else if trailing_backslashes % 2 == 1 {
        Err("the regular expression ends inside an escape".to_owned())
    } else {
        // As in JSON Schema's patterns, `\d` and `\w` are ASCII.
        Ok(format!("/{}/", regex_to_lark(regex, "dw")))
    }
}
