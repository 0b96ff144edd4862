//! Guesses a request's next tokens from what followed the same tokens earlier in it.

const SHORTEST_MATCH: usize = 2;
const LONGEST_MATCH: usize = 32;

/// Backs off by asking for a longer match after each miss. So it stays quiet on text that only
/// happens to repeat a word, and speaks up again when a passage is really being copied.
pub struct Guesser {
    required_match: usize,
}

impl Default for Guesser {
    fn default() -> Self {
        Self {
            required_match: SHORTEST_MATCH + 1,
        }
    }
}

impl Guesser {
    /// Up to `limit` tokens, to follow `tokens` and the `num_unseen` that are still being sampled.
    pub fn guess(&self, tokens: &[u32], num_unseen: usize, limit: usize) -> Vec<u32> {
        let (matched, end) = longest_match(tokens);
        if matched < self.required_match {
            return Vec::new();
        }
        // A match that runs into the end of the text is a loop, which may well go round again.
        let continuation = tokens[end..].iter().cycle().skip(num_unseen);
        continuation.take(limit.min(2 * matched)).copied().collect()
    }

    /// Takes note of how many of the last guesses were right.
    pub fn learn(&mut self, num_right: usize) {
        self.required_match = match num_right {
            0 => (self.required_match * 2).min(LONGEST_MATCH),
            1 => self.required_match,
            _ => (self.required_match / 2).max(SHORTEST_MATCH),
        };
    }
}

/// The length of the longest suffix that occurred before, and where it last ended.
fn longest_match(tokens: &[u32]) -> (usize, usize) {
    let mut best = (0, 0);
    for end in (1..tokens.len()).rev() {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        let equal = pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b);
        let matched = equal.count();
        if matched > best.0 {
            best = (matched, end);
        }
        if matched == LONGEST_MATCH {
            break;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guess(guesser: &Guesser, text: &str, num_unseen: usize) -> String {
        let tokens: Vec<_> = text.chars().map(u32::from).collect();
        let draft_tokens = guesser.guess(&tokens, num_unseen, 4);
        draft_tokens
            .into_iter()
            .filter_map(char::from_u32)
            .collect()
    }

    #[test]
    fn it_continues_the_longest_match_and_of_those_the_latest() {
        let guesser = Guesser::default();
        assert_eq!(guess(&guesser, "abcd12345 bcd6789 abcd", 0), "1234");
        assert_eq!(guess(&guesser, "abcd12345 bcd6789 abcd", 1), "2345");
        assert_eq!(guess(&guesser, "abc1234-abc5678+abc", 0), "5678");
        assert_eq!(guess(&guesser, "ababa", 0), "baba");
        assert_eq!(guess(&guesser, "abcdefg", 0), "");
    }

    #[test]
    fn misses_silence_it_until_a_longer_match_hits() {
        let mut guesser = Guesser::default();
        guesser.learn(0);
        assert_eq!(guess(&guesser, "abc1234 abc", 0), "");
        assert_eq!(guess(&guesser, "abcdef1234 abcdef", 0), "1234");
        guesser.learn(4);
        assert_eq!(guess(&guesser, "abc1234 abc", 0), "1234");
    }
}
