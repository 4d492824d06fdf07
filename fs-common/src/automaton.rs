//! The step of a compiled policy.
//!
//! A table is a run of rows of 32-bit words, one row per state. Column 0 holds the state's
//! [`Rights`]; every other column holds the next state for one class of bytes. NUL, which no name
//! contains, is the only byte of class 0.
//!
//! A path is fed from the root state with a `/` before every name: `src/a.c` as `/src/a.c`.

use bytemuck::{Pod, Zeroable};

/// A state, as the index of its row's first word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct State(pub u32);

/// What may be done to the path that leads to a state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Rights(pub u32);

impl Rights {
    /// Nothing but passing through.
    pub const NONE: Self = Self(0);
    /// Read, list, execute and watch.
    pub const READ: Self = Self(1);
    /// Change the contents and times. Devices have this without [`Self::WRITE`].
    pub const WRITE_DATA: Self = Self(1 << 1);
    /// Create, remove, rename, and change the mode, owner, attributes and flags.
    pub const WRITE: Self = Self(1 << 2);
    /// Make or remove a folder here: the path is writable or on the way to one that is.
    pub const FOLDER: Self = Self(1 << 3);
    /// Put a symlink here: the path is writable and is no parent named by a deny or protect rule.
    pub const SYMLINK: Self = Self(1 << 4);
    /// Follow a symlink that stands here: no deny rule covers the path.
    pub const FOLLOW: Self = Self(1 << 5);
    /// Connect to a socket here that someone outside the run has bound.
    pub const CONNECT: Self = Self(1 << 6);
    /// Read a file here that is private to its owner, though the run did not make it.
    pub const READ_PRIVATE: Self = Self(1 << 7);
    /// Change or remove such a file.
    pub const CHANGE_PRIVATE: Self = Self(1 << 8);
    /// Change or remove a file here that the run did not make.
    pub const CHANGE_EXISTING: Self = Self(1 << 9);
    /// The last three. Each only lifts a rule of [`crate::ownership`], and allows nothing by itself.
    pub const OWNERSHIP: Self =
        Self::READ_PRIVATE.with(Self::CHANGE_PRIVATE).with(Self::CHANGE_EXISTING);
    /// Every right.
    pub const ALL: Self = Self((1 << 10) - 1);

    /// Whether every right of `other` is among these.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// These rights and those of `other`.
    #[inline]
    #[must_use]
    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// These rights less those of `other`.
    #[inline]
    #[must_use]
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// A transition table, wherever it is stored.
pub trait Table {
    /// The word at `index`.
    fn word(&self, index: u32) -> u32;

    /// The column for `byte`.
    fn class(&self, byte: u8) -> u8;

    /// The state after one more byte, which must not be NUL.
    #[inline]
    fn step(&self, state: State, byte: u8) -> State {
        State(self.word(state.0.wrapping_add(u32::from(self.class(byte)))))
    }

    /// The state from which the names inside the folder at `state` are read.
    #[inline]
    fn beneath(&self, state: State) -> State {
        self.step(state, b'/')
    }

    /// The state of `path`, one or more names joined by `/`, inside the folder at `state`. The
    /// empty path is the folder itself.
    #[inline]
    fn descend(&self, state: State, path: &[u8]) -> State {
        if path.is_empty() {
            return state;
        }
        path.iter().fold(self.beneath(state), |state, &byte| self.step(state, byte))
    }

    /// The rights of the path that leads to `state`.
    #[inline]
    fn rights(&self, state: State) -> Rights {
        Rights(self.word(state.0))
    }
}
