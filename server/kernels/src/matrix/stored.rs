//! A matrix in an [`Arena`]: a record of numbers, with its sizes and the positions of its arrays.
//!
//! No array's length is stored. Each follows from the matrix's sizes, and is checked against the
//! arena, so a wrong record gives an error or a wrong matrix, but never a read out of bounds.

use bytemuck::{Pod, cast_slice};

use super::{DenseMatrix, Int16Matrix, Matrix, PackedMatrix, TrellisMatrix};
use crate::memory::{Arena, Weights};
use crate::{Error, Result, ensure};

pub(super) const UNKNOWN_KIND: Error = Error::Invalid("a stored matrix is of an unknown kind");

impl Matrix {
    /// Adds the record of a matrix that was made within [`Arena::fill`], and returns its position.
    pub fn save(&self, arena: &mut Arena) -> Result<usize> {
        let numbers = Vec::new();
        let mut to = Writer { arena, numbers };
        match self {
            Self::Packed(matrix) => matrix.save(to.kind(0))?,
            Self::Trellis(matrix) => matrix.save(to.kind(1))?,
            Self::Dense(matrix) => matrix.save(to.kind(2))?,
            Self::Int16(matrix) => matrix.save(to.kind(3))?,
        }
        let numbers = to.numbers;
        arena.save_record(cast_slice(&numbers))
    }

    /// The matrix whose record is at `position`. Its arrays stay where they are.
    pub fn restore(arena: &Arena, position: usize) -> Result<Self> {
        let record = &arena.record(position)?;
        let mut from = Reader { arena, record };
        match from.number()? {
            0 => PackedMatrix::restore(&mut from).map(Self::Packed),
            1 => TrellisMatrix::restore(&mut from).map(Self::Trellis),
            2 => DenseMatrix::restore(&mut from).map(Self::Dense),
            3 => Int16Matrix::restore(&mut from).map(Self::Int16),
            _ => Err(UNKNOWN_KIND),
        }
    }
}

pub(super) struct Writer<'a> {
    arena: &'a Arena,
    numbers: Vec<usize>,
}

impl Writer<'_> {
    pub fn numbers(&mut self, numbers: impl IntoIterator<Item = usize>) {
        self.numbers.extend(numbers);
    }

    /// Tells the reader which variant follows.
    pub fn kind(&mut self, kind: usize) -> &mut Self {
        self.numbers.push(kind);
        self
    }

    pub fn float(&mut self, value: f32) {
        self.numbers.push(value.to_bits() as usize);
    }

    pub fn choice<T: PartialEq>(&mut self, choices: &[T], chosen: T) -> Result<()> {
        let index = choices.iter().position(|choice| *choice == chosen);
        self.numbers.push(index.ok_or(UNKNOWN_KIND)?);
        Ok(())
    }

    pub fn array<T>(&mut self, array: &Weights<T>) -> Result<()> {
        self.numbers.push(self.arena.position_of(array)?);
        Ok(())
    }
}

pub(super) struct Reader<'a> {
    arena: &'a Arena,
    /// What has not been read yet.
    record: &'a [u8],
}

impl Reader<'_> {
    pub fn number(&mut self) -> Result<usize> {
        let next = self.record.split_first_chunk();
        let (bytes, rest) = next.ok_or(Error::Invalid("a stored matrix is cut short"))?;
        self.record = rest;
        Ok(usize::from_ne_bytes(*bytes))
    }

    /// A number above zero, and small enough that the sum of all such numbers cannot overflow.
    pub fn size(&mut self) -> Result<usize> {
        let size = self.number()?;
        let is_plausible = (1..1 << 31).contains(&size);
        ensure(is_plausible, "a stored matrix has an impossible size").map(|()| size)
    }

    pub fn flag(&mut self) -> Result<bool> {
        self.choice(&[false, true])
    }

    pub fn float(&mut self) -> Result<f32> {
        self.number().map(|bits| f32::from_bits(bits as u32))
    }

    pub fn choice<T: Copy>(&mut self, choices: &[T]) -> Result<T> {
        choices.get(self.number()?).copied().ok_or(UNKNOWN_KIND)
    }

    pub fn array<T: Pod>(&mut self, shape: &[usize]) -> Result<Weights<T>> {
        let len = shape.iter().copied().fold(1, usize::saturating_mul);
        self.arena.array(self.number()?, len)
    }
}
