//! Reports thoughts and text without the whitespace that the model puts around their marks.

use std::mem::take;

use crate::chat::Event;
use crate::chat::syntax::Section;

#[derive(Clone)]
pub struct TextWriter {
    /// Whether thoughts and all marks are reported as text.
    is_inline: bool,
    /// Whitespace is held back until it is known that no mark follows it.
    held: String,
    follows_mark: bool,
    /// The sections that have had text. A further message of one is a new paragraph.
    begun: Vec<Section>,
}

impl TextWriter {
    pub fn new(is_inline: bool, follows_mark: bool) -> Self {
        Self {
            is_inline,
            held: String::new(),
            follows_mark: follows_mark && !is_inline,
            begun: Vec::new(),
        }
    }

    pub fn write(&mut self, section: Section, text: &str, events: &mut Vec<Event>) {
        let visible = text.trim_end();
        if visible.is_empty() {
            return self.held += text;
        }
        let mut whole = take(&mut self.held) + visible;
        if take(&mut self.follows_mark) {
            // The first line keeps its indentation.
            let space = &whole[..whole.len() - whole.trim_start().len()];
            whole.drain(..space.rfind('\n').map_or(space.len(), |at| at + 1));
            if self.begun.contains(&section) {
                whole.insert_str(0, "\n\n");
            }
        }
        if !self.begun.contains(&section) {
            self.begun.push(section);
        }
        self.emit(section, whole, events);
        self.held = text[visible.len()..].to_owned();
    }

    pub fn mark(&mut self, text: &str, events: &mut Vec<Event>) {
        if self.is_inline {
            self.write(Section::Text, text, events);
        } else {
            self.held.clear();
            self.follows_mark = true;
        }
    }

    /// Reports the held whitespace, when no mark can follow it.
    pub fn flush(&mut self, section: Section, events: &mut Vec<Event>) {
        if !self.held.is_empty() && !self.follows_mark {
            let held = take(&mut self.held);
            self.emit(section, held, events);
        }
    }

    fn emit(&self, section: Section, text: String, events: &mut Vec<Event>) {
        events.push(match section {
            Section::Thought if !self.is_inline => Event::Reasoning(text),
            _ => Event::Text(text),
        });
    }
}
