//! The model shard's prefix cache on disk. It asserts that each piece is saved with the contents
//! that its tokens give, and it loads those contents.

use proptest::sample::Index;

use super::shard::{Blocks, ModelShard, hash};
use crate::pb::transfer_request::Kind as TransferKind;
use crate::pb::{TransferRequest, TransferResponse};
use crate::scheduler::Capacity;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Piece {
    Block,
    WindowBlock,
    State,
}

/// A file is named by the hash of the tokens up to its end.
type File = (Piece, u64);

pub struct Disk {
    capacity: Capacity,
    pub files: Vec<File>,
    pub is_full: bool,
}

pub fn window_blocks_of(transfer: &TransferRequest) -> &[u32] {
    (transfer.resume_point.as_ref()).map_or(&[], |of| &of.window_blocks)
}

/// Each piece that a transfer names, with the point at its end and its number in its pool.
fn pieces_of(transfer: &TransferRequest) -> Vec<(Piece, usize, u32)> {
    let blocks = (transfer.first_block as usize + 1..).zip(&transfer.blocks);
    let mut pieces = Vec::from_iter(blocks.map(|(point, &block)| (Piece::Block, point, block)));
    if let Some(resume_point) = &transfer.resume_point {
        let point = resume_point.point as usize;
        let window = (0..=point)
            .rev()
            .zip(resume_point.window_blocks.iter().rev());
        pieces.extend(window.map(|(point, &block)| (Piece::WindowBlock, point, block)));
        pieces.extend(resume_point.state.map(|state| (Piece::State, point, state)));
    }
    pieces
}

impl Disk {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            files: Vec::new(),
            is_full: false,
        }
    }

    pub fn count(&self, piece: Piece) -> usize {
        self.files.iter().filter(|file| file.0 == piece).count()
    }

    pub fn lose_file_of(&mut self, transfer: &TransferRequest, index: Index) {
        let pieces = pieces_of(transfer);
        if !pieces.is_empty() {
            let &(piece, point, _) = index.get(&pieces);
            let lost = self.file(transfer, piece, point);
            self.files.retain(|&file| file != lost);
        }
    }

    pub fn begin(transfer: &TransferRequest, shard: &mut ModelShard) {
        if transfer.kind() == TransferKind::Load {
            for (piece, _, number) in pieces_of(transfer) {
                match piece {
                    Piece::Block => shard.blocks.poison(&[number]),
                    Piece::WindowBlock => shard.window_blocks.poison(&[number]),
                    Piece::State => shard.states.poison(number),
                }
            }
        }
    }

    pub fn transfer(
        &mut self,
        request: &TransferRequest,
        shard: &mut ModelShard,
    ) -> TransferResponse {
        let loads = request.kind() == TransferKind::Load;
        Self::begin(request, shard);
        for (piece, point, number) in pieces_of(request) {
            let file = self.file(request, piece, point);
            let exists = self.files.contains(&file);
            if loads && !exists {
                continue;
            }
            let context = &request.token_ids[..point * self.capacity.block_size];
            let access = |blocks: &mut Blocks| {
                for (offset, end) in
                    (context.len() - self.capacity.block_size..context.len()).enumerate()
                {
                    blocks.access(
                        number,
                        offset,
                        hash(request.adapter, &context[..=end]),
                        loads,
                    );
                }
            };
            match piece {
                Piece::Block => access(&mut shard.blocks),
                Piece::WindowBlock => access(&mut shard.window_blocks),
                Piece::State => shard.states.access(number, request.adapter, context, loads),
            }
            if !exists && !self.is_full {
                self.files.push(file);
            }
        }
        match request.kind() {
            TransferKind::Save => self.stored(request, 0),
            TransferKind::Find => self.stored(request, request.first_block as usize),
            TransferKind::Load => {
                let mut loaded = self.stored(request, request.first_block as usize);
                let wanted = request.resume_point.as_ref().map(|of| of.point);
                loaded.resume_points.retain(|&point| Some(point) == wanted);
                loaded
            }
        }
    }

    fn stored(&self, request: &TransferRequest, first_block: usize) -> TransferResponse {
        let has = |piece, point| self.files.contains(&self.file(request, piece, point));
        let points = first_block + 1..=request.token_ids.len() / self.capacity.block_size;
        let points = Vec::from_iter(points.take_while(|&point| has(Piece::Block, point)));
        let can_resume = |&point: &usize| {
            let window = self.capacity.window;
            let first = window.map_or(point, |(window, _)| window.first_block_at(point));
            (first.max(first_block) + 1..=point).all(|point| has(Piece::WindowBlock, point))
                && (self.capacity.checkpoints.is_none() || has(Piece::State, point))
        };
        TransferResponse {
            num_blocks: (first_block + points.len()) as u32,
            resume_points: (points.into_iter().filter(can_resume).map(|of| of as u32)).collect(),
            bytes: 0,
        }
    }

    fn file(&self, request: &TransferRequest, piece: Piece, point: usize) -> File {
        let context = &request.token_ids[..point * self.capacity.block_size];
        (piece, hash(request.adapter, context))
    }
}
