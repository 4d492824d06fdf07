//! Compiles a table of system calls into a seccomp filter.

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W,
    SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_USER_NOTIF, c_long, sock_filter,
};

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;

/// The last call that has been reviewed, `file_setattr`. A later one might change files.
const LAST_KNOWN: u32 = 469;
/// Numbers that x86-64 has yet to give out, below those that all architectures share.
const UNASSIGNED: std::ops::Range<u32> = 337..424;

/// A test on a call's registers, which unlike its memory cannot change under us.
#[derive(Clone, Copy, Debug)]
pub(super) enum Test {
    /// The argument at this index, under this mask, has one of these values.
    Among(u32, u32, &'static [u32]),
    /// Some bit of the 64-bit argument at this index is set.
    Given(u32),
}

impl Test {
    pub(super) const fn is(index: u32, values: &'static [u32]) -> Self {
        Self::Among(index, u32::MAX, values)
    }
}

/// What the filter does with a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// Ask the broker.
    Notify,
    /// Return this errno, or success for 0.
    Return(i32),
}

/// Calls of one number that pass every test. The first rule that matches counts.
pub(super) type Rule = (c_long, &'static [Test], Action);

/// The filter for `rules`. Other calls are allowed if they are known and of this architecture.
///
/// Installing it takes time for each instruction, so each answer is there once.
pub(super) fn compile(rules: impl IntoIterator<Item = Rule>) -> Vec<sock_filter> {
    let mut rules: Vec<Rule> = rules.into_iter().collect();
    rules.sort_by_key(|rule| rule.0);
    let mut code = Code::default();
    let allowed = code.give(SECCOMP_RET_ALLOW);
    let unknown = code.give(answer(Action::Return(libc::ENOSYS)));
    let mut special = vec![(UNASSIGNED, unknown), (LAST_KNOWN + 1..u32::MAX, unknown)];
    for rules in rules.chunk_by(|a, b| a.0 == b.0) {
        let number = u32::try_from(rules[0].0).expect("numbers are positive");
        let first = rules.iter().rfold(allowed, |otherwise, &(_, tests, action)| {
            let last = code.give(answer(action));
            tests.iter().rfold(last, |then, &test| code.check(test, then, otherwise))
        });
        special.push((number..number + 1, first));
    }
    special.sort_by_key(|(range, _)| range.start);
    let (mut ranges, mut next) = (Vec::new(), 0);
    for (range, first) in special {
        ranges.extend((next < range.start).then_some((next, allowed)));
        ranges.push((range.start, first));
        next = range.end;
    }
    ranges.dedup_by_key(|&mut (_, first)| first);
    code.search(&ranges);
    let by_number = code.load(0);
    code.jump(BPF_JEQ, AUDIT_ARCH, by_number, unknown);
    code.load(4);
    code.0.reverse();
    code.0
}

fn answer(action: Action) -> u32 {
    match action {
        Action::Notify => SECCOMP_RET_USER_NOTIF,
        Action::Return(errno) => SECCOMP_RET_ERRNO | errno.cast_unsigned(),
    }
}

/// Instructions, last first, so that the target of each jump is there before the jump.
#[derive(Default)]
struct Code(Vec<sock_filter>);

/// An index into [`Code`]. Each method returns the one at which its instructions start.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Label(usize);

impl Code {
    /// A binary search, since the kernel runs the filter for every number as it installs it.
    fn search(&mut self, ranges: &[(u32, Label)]) -> Label {
        if let [(_, first)] = ranges {
            return *first;
        }
        let (low, high) = ranges.split_at(ranges.len() / 2);
        let (above, below) = (self.search(high), self.search(low));
        self.jump(BPF_JGE, high[0].0, above, below)
    }

    fn check(&mut self, test: Test, then: Label, otherwise: Label) -> Label {
        let low_word = |index| 16 + 8 * index;
        match test {
            Test::Among(index, mask, values) => {
                values.iter().fold(otherwise, |next, &it| self.jump(BPF_JEQ, it, then, next));
                if mask != u32::MAX {
                    self.push(BPF_ALU | BPF_AND | BPF_K, mask, [0; 2]);
                }
                self.load(low_word(index))
            }
            Test::Given(index) => [4, 0].into_iter().fold(otherwise, |next, half| {
                self.jump(BPF_JEQ, 0, next, then);
                self.load(low_word(index) + half)
            }),
        }
    }

    fn give(&mut self, answer: u32) -> Label {
        let is_it = |step: &sock_filter| u32::from(step.code) == BPF_RET && step.k == answer;
        let known = self.0.iter().position(is_it).map(Label);
        known.unwrap_or_else(|| self.push(BPF_RET | BPF_K, answer, [0; 2]))
    }

    /// It goes on with the instruction that was added before it.
    fn load(&mut self, offset: u32) -> Label {
        self.push(BPF_LD | BPF_W | BPF_ABS, offset, [0; 2])
    }

    fn jump(&mut self, condition: u32, value: u32, if_true: Label, if_false: Label) -> Label {
        // The tables are fixed, and a test compiles each of them.
        let near = |Label(to)| u8::try_from(self.0.len() - to - 1).expect("at most 255 steps");
        self.push(BPF_JMP | condition | BPF_K, value, [if_true, if_false].map(near))
    }

    fn push(&mut self, code: u32, k: u32, [jt, jf]: [u8; 2]) -> Label {
        let code = u16::try_from(code).expect("codes have 16 bits");
        self.0.push(sock_filter { code, jt, jf, k });
        Label(self.0.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::super::kernel::Kernel;
    use super::super::table;
    use super::*;

    /// What the kernel would answer.
    fn run(filter: &[sock_filter], arch: u32, number: u32, arguments: [u64; 6]) -> u32 {
        let mut data = [number.to_le_bytes(), arch.to_le_bytes(), [0; 4], [0; 4]].concat();
        data.extend(arguments.iter().flat_map(|argument| argument.to_le_bytes()));
        let (mut at, mut value) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = filter[at];
            let branch = |taken| usize::from(if taken { jt } else { jf });
            match u32::from(code) {
                BPF_RET => return k,
                code if code == BPF_LD | BPF_ABS => {
                    value = u32::from_le_bytes(*data[k as usize..].first_chunk().unwrap());
                }
                code if code == BPF_ALU | BPF_AND => value &= k,
                code if code == BPF_JMP | BPF_JEQ => at += branch(value == k),
                code if code == BPF_JMP | BPF_JGE => at += branch(value >= k),
                code => panic!("unknown code {code}"),
            }
            at += 1;
        }
    }

    #[test]
    fn the_filter_does_what_its_table_says() {
        let holds = |test: &Test, arguments: [u64; 6]| match *test {
            Test::Among(index, mask, values) => {
                let masked = arguments[index as usize] & u64::from(mask);
                values.iter().any(|&value| masked == u64::from(value))
            }
            Test::Given(index) => arguments[index as usize] != 0,
        };
        let values = [0, 1, 4, 8, 10, 16, 0x5412, 0x4008_6602, 0x20_0000, 1 << 32, (1 << 32) + 10];
        for (abi, lends_descriptors) in [(2, true), (2, false), (6, true), (9, true), (9, false)] {
            let rules: Vec<Rule> = table::rules(Kernel { abi, lends_descriptors }).collect();
            let filter = compile(rules.clone());
            for number in (0..=LAST_KNOWN).filter(|number| !UNASSIGNED.contains(number)) {
                for (a, b) in values.iter().flat_map(|&a| values.map(|b| (a, b))) {
                    let arguments = [a, b, a, b, b, 0];
                    let rule = rules.iter().find(|(wanted, tests, _)| {
                        *wanted == c_long::from(number)
                            && tests.iter().all(|it| holds(it, arguments))
                    });
                    let wanted = rule.map_or(SECCOMP_RET_ALLOW, |rule| answer(rule.2));
                    assert_eq!(run(&filter, AUDIT_ARCH, number, arguments), wanted, "{number}");
                }
            }
        }
    }

    #[test]
    fn newer_calls_and_other_architectures_do_not_exist() {
        let (filter, missing) = (compile([]), answer(Action::Return(libc::ENOSYS)));
        let x32_open = 0x4000_0002;
        for number in [UNASSIGNED.start, LAST_KNOWN + 1, x32_open, u32::MAX] {
            assert_eq!(run(&filter, AUDIT_ARCH, number, [0; 6]), missing, "{number}");
        }
        let i386 = 0x4000_0003;
        assert_eq!(run(&filter, i386, 5, [0; 6]), missing);
        assert_eq!(run(&filter, AUDIT_ARCH, 5, [0; 6]), SECCOMP_RET_ALLOW);
    }
}
