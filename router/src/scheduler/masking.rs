//! Keeps a request out of the steps for which its grammar's mask is not ready.

use super::{RequestId, Scheduler};

impl Scheduler {
    /// Sets how many masks have been computed for the request so far. It is not scheduled until its
    /// next token has one. With `None` it is scheduled at once, and its mask is computed meanwhile.
    pub fn set_masks_ready(&mut self, id: RequestId, count: Option<usize>) {
        let sequence = match self.index_of(id) {
            Some(index) => Some(&mut self.running[index].sequence),
            None => self.waiting.iter_mut().find(|sequence| sequence.id == id),
        };
        if let Some(sequence) = sequence {
            sequence.masks_ready = count;
        }
    }

    /// Cancels the request's sample in the only step in flight, because its mask is late. That
    /// position is computed again once [`Self::set_masks_ready`] allows it.
    pub fn defer_sample(&mut self, id: RequestId) {
        let mut rows = self.in_flight.iter_mut().flat_map(|step| &mut step.rows);
        let row = rows.rfind(|row| row.request == id && row.samples);
        let row = row.expect("only a row that samples awaits a mask");
        metrics::counter!("shardline_late_masks").increment(1);
        row.samples = false;
        row.end -= 1;

        let index = self.index_of(id).expect("a row keeps its slot");
        let running = &mut self.running[index];
        running.num_scheduled -= 1;
        running.num_placeholders -= 1;
        running.sequence.masks_ready = Some(running.sequence.output_length());
    }
}
