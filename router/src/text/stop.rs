//! Finds stop strings in text that arrives token by token.

use std::collections::VecDeque;

/// Passes text through, holding back whatever may turn out to begin a stop string.
///
/// Special tokens take part in matching but are left out of the result.
pub struct StopScanner {
    patterns: Vec<Pattern>,
    /// The bytes of the longest partial match. Those of special tokens are `None`.
    held: VecDeque<Option<u8>>,
}

#[derive(Debug, PartialEq)]
pub struct Scanned {
    /// Text that is now known to come before any stop string.
    pub text: String,
    /// The stop string that follows it, if one is complete. Anything after that is dropped.
    pub stop: Option<String>,
}

impl StopScanner {
    /// No stop string may be empty.
    pub fn new(stops: &[String]) -> Self {
        Self {
            patterns: stops.iter().map(|stop| Pattern::new(stop)).collect(),
            held: VecDeque::new(),
        }
    }

    /// The stop string that ends first wins; of two that end together, the longer.
    pub fn push(&mut self, text: &str, special: bool, is_last: bool) -> Scanned {
        for byte in text.bytes() {
            self.held.push_back((!special).then_some(byte));
            let complete = self
                .patterns
                .iter_mut()
                .filter_map(|pattern| pattern.advance(byte));
            if let Some(length) = complete.max() {
                let text = self.release_all_but(length);
                return Scanned {
                    text,
                    stop: Some(self.release_all_but(0)),
                };
            }
        }
        let partial = self.patterns.iter().map(|pattern| pattern.matched).max();
        let text = self.release_all_but(partial.filter(|_| !is_last).unwrap_or(0));
        Scanned { text, stop: None }
    }

    /// Passes text through without looking at it, after whatever was held back.
    pub fn skip(&mut self, text: &str, special: bool) -> Scanned {
        for pattern in &mut self.patterns {
            pattern.matched = 0;
        }
        let text = self.release_all_but(0) + if special { "" } else { text };
        Scanned { text, stop: None }
    }

    fn release_all_but(&mut self, keep: usize) -> String {
        let bytes = self
            .held
            .drain(..self.held.len() - keep)
            .flatten()
            .collect();
        String::from_utf8(bytes).expect("a match begins and ends between characters")
    }
}

/// A Knuth-Morris-Pratt matcher: constant work per byte, however long the stop string, and it
/// knows the length of a partial match, which the search libraries do not expose.
struct Pattern {
    bytes: Vec<u8>,
    /// For each prefix, the length of its longest proper suffix that is a prefix too.
    borders: Vec<usize>,
    matched: usize,
}

impl Pattern {
    fn new(stop: &str) -> Self {
        let mut pattern = Self {
            bytes: stop.into(),
            borders: vec![0],
            matched: 0,
        };
        for byte in stop.bytes().skip(1) {
            pattern.advance(byte);
            pattern.borders.push(pattern.matched);
        }
        pattern.matched = 0;
        pattern
    }

    /// Returns the stop string's length if `byte` completes it.
    fn advance(&mut self, byte: u8) -> Option<usize> {
        while self.matched > 0 && self.bytes.get(self.matched) != Some(&byte) {
            self.matched = self.borders[self.matched - 1];
        }
        self.matched += usize::from(self.bytes[self.matched] == byte);
        (self.matched == self.bytes.len()).then_some(self.matched)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skipped_text_releases_what_was_held_and_is_no_part_of_a_match() {
        let mut scanner = StopScanner::new(&["ab".to_owned()]);
        assert_eq!(scanner.push("xa", false, false).text, "x");
        assert_eq!(scanner.skip("ba", false).text, "aba");
        let scanned = scanner.push("bxab", false, false);
        assert_eq!(
            (&*scanned.text, scanned.stop.as_deref()),
            ("bx", Some("ab"))
        );
    }
}
