//! The C library's heap.

/// Has all threads allocate from one heap. glibc would give each its own, and each would keep what
/// its thread once needed.
pub(crate) fn share_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Gives freed memory back to the system. Reading the kernel's types takes some 100 MB for a
/// moment, and glibc would keep them.
pub(crate) fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}
