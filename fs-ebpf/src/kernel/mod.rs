//! Typed access to kernel structures. No other module reads kernel memory.

mod descriptors;
mod files;
mod mounts;
mod read;
mod tasks;

pub use self::files::{Attributes, Dentry, File, Inode, Path, SHORT_NAME};
pub use self::mounts::Mount;
pub use self::read::{Direct, Probed, Reader, argument, copy_text, nullable_argument};
pub use self::tasks::{Cgroup, Sock, Task};
