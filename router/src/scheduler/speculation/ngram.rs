//! N-gram speculative decoding, also called prompt lookup: the draft tokens are those that followed
//! an earlier occurrence of the request's last tokens.

use super::acceptance::Rate;

const SHORTEST_MATCH: usize = 2;
const LONGEST_MATCH: usize = 32;

/// How often a match goes on for one more token, by its length: 2 or 3, 4 to 7, and so on to 32.
const USUAL_RATES: [f64; 5] = [0.35, 0.6, 0.8, 0.9, 0.95];
/// A request's own text outweighs those rates after this many tokens, and fades after `MEMORY`.
const USUAL_WEIGHT: f64 = 4.0;
const MEMORY: f64 = 24.0;

/// It checks each of its matches against the tokens that follow, whether or not a draft was sent.
/// So it learns at no cost that a text merely repeats a word, or that a passage is being copied.
pub struct NgramProposer {
    rates: [Rate; USUAL_RATES.len()],
    unchecked: Option<Match>,
}

/// The `length` tokens before `end` are the same as those before `earlier_end`.
struct Match {
    length: usize,
    earlier_end: usize,
    end: usize,
}

impl Default for NgramProposer {
    fn default() -> Self {
        Self {
            rates: USUAL_RATES.map(|rate| Rate::assumed(rate, USUAL_WEIGHT)),
            unchecked: None,
        }
    }
}

impl NgramProposer {
    /// Returns `limit` draft tokens or none, and for each the chance that it is accepted. They
    /// follow `tokens` and then `num_placeholders` more, which the steps in flight are sampling.
    pub fn propose(
        &mut self,
        tokens: &[u32],
        num_placeholders: usize,
        limit: usize,
    ) -> (Vec<u32>, Vec<f64>) {
        self.check(tokens);
        let (length, earlier_end) = longest_match(tokens);
        if length < SHORTEST_MATCH {
            return Default::default();
        }
        self.unchecked = Some(Match {
            length,
            earlier_end,
            end: tokens.len(),
        });
        // A continuation that reaches the end of the text is a loop, so it is likely to repeat.
        let continuation = tokens[earlier_end..].iter().copied().cycle();
        let chances = (length..).scan(1.0, |chance, length| {
            *chance *= self.rates[class(length)].mean;
            Some(*chance)
        });
        let draft = continuation.zip(chances).skip(num_placeholders);
        draft.take(limit).unzip()
    }

    fn check(&mut self, tokens: &[u32]) {
        let Some(last) = self.unchecked.take() else {
            return;
        };
        let pairs = tokens[last.end..].iter().zip(&tokens[last.earlier_end..]);
        for (length, (actual, proposed)) in (last.length..).zip(pairs) {
            self.rates[class(length)].record(actual == proposed, MEMORY);
            if actual != proposed {
                break;
            }
        }
    }
}

fn class(length: usize) -> usize {
    (length.min(LONGEST_MATCH) / SHORTEST_MATCH).ilog2() as usize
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

    fn tokens(text: &str) -> Vec<u32> {
        text.chars().map(u32::from).collect()
    }

    fn propose(text: &str, num_placeholders: usize) -> String {
        let (draft, _) = NgramProposer::default().propose(&tokens(text), num_placeholders, 4);
        draft.into_iter().filter_map(char::from_u32).collect()
    }

    /// The chance of the first draft token, for a proposer that has followed all of `text`.
    fn chance_after(text: &str) -> f64 {
        let (tokens, mut proposer) = (tokens(text), NgramProposer::default());
        for end in 1..tokens.len() {
            proposer.propose(&tokens[..end], 0, 1);
        }
        proposer.propose(&tokens, 0, 1).1[0]
    }

    #[test]
    fn it_continues_the_longest_match_and_of_those_the_latest() {
        assert_eq!(propose("abcd12345 bcd6789 abcd", 0), "1234");
        assert_eq!(propose("abcd12345 bcd6789 abcd", 1), "2345");
        assert_eq!(propose("abc1234-abc5678+abc", 0), "5678");
        assert_eq!(propose("ababa", 0), "baba");
        assert_eq!(propose("abcdefg", 0), "");
    }

    #[test]
    fn it_learns_how_far_to_trust_a_short_match() {
        assert!(chance_after("ab1ab2ab3ab4ab5ab6ab7ab8ab9ab") < 0.15);
        assert!(chance_after("abcd1abcd2efgh3efgh4ijkl5ijkl6ab") > 0.65);
    }
}
