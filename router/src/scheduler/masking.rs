//! Keeps a request out of the steps for which its grammar's mask is not ready.

use super::{RequestId, Scheduler};

impl Scheduler {
    /// The request gets no rows while its output has `limit` tokens. `None` lifts the limit.
    pub fn limit_output(&mut self, id: RequestId, limit: Option<usize>) {
        let sequence = match self.index_of(id) {
            Some(index) => Some(&mut self.running[index].sequence),
            None => self.waiting.iter_mut().find(|sequence| sequence.id == id),
        };
        if let Some(sequence) = sequence {
            sequence.output_limit = limit;
        }
    }

    /// Takes back the token that the request was to sample in the only step in flight. It computes
    /// that position again once [`Self::limit_output`] lets it.
    pub fn sit_out(&mut self, id: RequestId) {
        let mut rows = self.in_flight.iter_mut().flat_map(|step| &mut step.rows);
        let row = rows.rfind(|row| row.request == id && row.samples);
        let row = row.expect("only a row that samples awaits a mask");
        metrics::counter!("shardline_late_masks").increment(1);
        row.samples = false;
        row.end -= 1;

        let index = self.index_of(id).expect("a row keeps its slot");
        let running = &mut self.running[index];
        running.num_scheduled -= 1;
        running.num_unseen -= 1;
        running.sequence.output_limit = Some(running.sequence.output_length());
    }
}
