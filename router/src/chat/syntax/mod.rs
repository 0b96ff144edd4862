//! How a model writes its turn: thoughts, then text, then tool calls. The parser and the grammar
//! are both made from this one description.

mod known;
mod pattern;
mod vocabulary;
mod write;

pub use known::{harmony, plain_calls, taught_calls, with_bare_json_variants};
pub use pattern::{
    Atom, Hole, KEY, Pattern, Piece, Symbol, WORD, is_key_character, is_word_character, text_of,
};
pub use vocabulary::Vocabulary;

#[derive(Debug)]
pub struct Syntax {
    /// The marks around a thought, if the model may think.
    pub thought: Option<Marks>,
    /// The marks around the answer's text. Most models write none, and then both are empty.
    pub text: Marks,
    /// More opening marks for text, such as that of text which announces calls.
    pub text_variants: Vec<Pattern>,
    /// What ends marked text when calls follow it.
    pub text_to_calls: Pattern,
    pub calls: CallSyntax,
    /// The tokens that end the assistant's turn in the template.
    pub end_of_turn: Vec<u32>,
}

#[derive(Clone, Debug, Default)]
pub struct Marks {
    pub open: Pattern,
    pub close: Pattern,
}

/// A run of calls is `first ARGUMENTS (next ARGUMENTS)* last`. Each field lists the ways to write
/// that part, the template's own first. `first` and `next` contain the tool's name.
#[derive(Clone, Debug)]
pub struct CallSyntax {
    pub first: Vec<Pattern>,
    /// More ways to write `first`, which are recognized but never forced on a model.
    pub variants: Vec<Pattern>,
    /// Empty if a turn has one call at most.
    pub next: Vec<Pattern>,
    pub last: Vec<Pattern>,
    /// How much whitespace the template writes between `last` and the end of the turn.
    pub num_trailing_spaces: usize,
    pub arguments: Arguments,
}

#[derive(Clone, Debug)]
pub enum Arguments {
    /// One JSON object.
    Json,
    /// `<parameter=KEY>VALUE</parameter>`: a string is raw text, and any other value is a literal.
    Tagged {
        separator: Pattern,
        /// The ways to write a string. A template may wrap some in CDATA, for example.
        strings: Vec<Tags>,
        others: Tags,
    },
    /// `KEY=VALUE`, in which every value is a literal of Python, or of Gemma 4 if there is a quote.
    Literals {
        separator: Pattern,
        key: Pattern,
        quote: Option<Piece>,
    },
}

/// The text around one argument's value. `open` contains the key.
#[derive(Clone, Debug, PartialEq)]
pub struct Tags {
    pub open: Pattern,
    /// The whitespace that the template puts before the value. That after it belongs to `close`.
    pub padding: String,
    pub close: Pattern,
}

/// The part of its turn that a model is writing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Section {
    /// Nothing but thoughts has been written, so a thought, text or calls may begin.
    Start,
    Thought,
    Text,
}

impl Syntax {
    pub fn text_opens(&self) -> impl Iterator<Item = &Pattern> {
        let opens = std::iter::once(&self.text.open).chain(&self.text_variants);
        opens.filter(|open| !open.is_empty())
    }

    /// Whether calls may begin anywhere in text, at a marker such as `<tool_call>`. Otherwise they
    /// are recognized only where text would begin, and only once a tool has been named.
    pub fn has_call_marker(&self) -> bool {
        self.text.open.is_empty() && self.calls.first.iter().all(Pattern::starts_with_marker)
    }
}
