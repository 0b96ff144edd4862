//! N-gram speculative decoding, also called prompt lookup: the draft tokens are those that followed
//! an earlier occurrence of the request's last tokens.

const SHORTEST_MATCH: usize = 2;
const LONGEST_MATCH: usize = 32;

/// The proposer requires a longer match after each rejected draft. So it proposes nothing for text
/// that merely repeats a word, and starts again when a passage is being copied.
pub struct NgramProposer {
    required_match: usize,
}

impl Default for NgramProposer {
    fn default() -> Self {
        Self {
            required_match: SHORTEST_MATCH + 1,
        }
    }
}

impl NgramProposer {
    /// Returns up to `limit` draft tokens. They follow `tokens` and then `num_placeholders`
    /// more, which the steps in flight are still sampling.
    pub fn propose(&self, tokens: &[u32], num_placeholders: usize, limit: usize) -> Vec<u32> {
        let (matched, end) = longest_match(tokens);
        if matched < self.required_match {
            return Vec::new();
        }
        // A continuation that reaches the end of the text is a loop, so it is likely to repeat.
        let continuation = tokens[end..].iter().cycle().skip(num_placeholders);
        continuation.take(limit.min(2 * matched)).copied().collect()
    }

    /// Adapts the required match to how many tokens of the last draft were accepted.
    pub fn record_accepted(&mut self, num_accepted: usize) {
        self.required_match = match num_accepted {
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

    fn propose(proposer: &NgramProposer, text: &str, num_placeholders: usize) -> String {
        let tokens: Vec<_> = text.chars().map(u32::from).collect();
        let draft_tokens = proposer.propose(&tokens, num_placeholders, 4);
        draft_tokens
            .into_iter()
            .filter_map(char::from_u32)
            .collect()
    }

    #[test]
    fn it_continues_the_longest_match_and_of_those_the_latest() {
        let proposer = NgramProposer::default();
        assert_eq!(propose(&proposer, "abcd12345 bcd6789 abcd", 0), "1234");
        assert_eq!(propose(&proposer, "abcd12345 bcd6789 abcd", 1), "2345");
        assert_eq!(propose(&proposer, "abc1234-abc5678+abc", 0), "5678");
        assert_eq!(propose(&proposer, "ababa", 0), "baba");
        assert_eq!(propose(&proposer, "abcdefg", 0), "");
    }

    #[test]
    fn after_a_rejected_draft_only_a_longer_match_is_proposed() {
        let mut proposer = NgramProposer::default();
        proposer.record_accepted(0);
        assert_eq!(propose(&proposer, "abc1234 abc", 0), "");
        assert_eq!(propose(&proposer, "abcdef1234 abcdef", 0), "1234");
        proposer.record_accepted(4);
        assert_eq!(propose(&proposer, "abc1234 abc", 0), "1234");
    }
}
