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
pub(super) fn compile(rules: impl IntoIterator<Item = Rule>) -> Vec<sock_filter> {
    let unknown = give(Action::Return(libc::ENOSYS));
    let mut rules: Vec<Rule> = rules.into_iter().collect();
    rules.sort_by_key(|rule| rule.0);
    let number = |rules: &[Rule]| u32::try_from(rules[0].0).expect("numbers are positive");
    let listed = rules.chunk_by(|a, b| a.0 == b.0);
    let mut special: Vec<_> = listed.map(|it| (number(it)..number(it) + 1, choose(it))).collect();
    special.extend([UNASSIGNED, LAST_KNOWN + 1..u32::MAX].map(|range| (range, vec![unknown])));
    special.sort_by_key(|(range, _)| range.start);
    let (mut ranges, mut next) = (Vec::<(u32, Vec<Step>)>::new(), 0);
    for (range, code) in special {
        ranges.extend((next < range.start).then(|| (next, choose(&[]))));
        ranges.push((range.start, code));
        next = range.end;
    }
    ranges.dedup_by(|later, earlier| later.1 == earlier.1);
    let mut steps = vec![load(4), jump(BPF_JEQ, AUDIT_ARCH, 1, 0), unknown, load(0)];
    search(&ranges, &mut steps);
    steps.into_iter().map(|Step(code, k, jt, jf)| sock_filter { code, jt, jf, k }).collect()
}

/// An instruction: its code, its constant, and how far it jumps if true and if false.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Step(u16, u32, u8, u8);

/// A binary search, since the kernel runs the filter for every number as it installs it.
fn search(ranges: &[(u32, Vec<Step>)], steps: &mut Vec<Step>) {
    if let [(_, code)] = ranges {
        return steps.extend(code);
    }
    let (low, high) = ranges.split_at(ranges.len() / 2);
    // Every range but the first is behind one jump.
    let below = low.iter().map(|(_, code)| code.len() + 1).sum::<usize>() - 1;
    steps.push(jump(BPF_JGE, high[0].0, below, 0));
    search(low, steps);
    search(high, steps);
}

fn choose(rules: &[Rule]) -> Vec<Step> {
    let mut code = Vec::new();
    for &(_, tests, action) in rules {
        // Built from the end, so that each test knows how much to skip when it fails.
        let guarded = |rest: Vec<Step>, &test| [check(test, rest.len()), rest].concat();
        code.extend(tests.iter().rev().fold(vec![give(action)], guarded));
        if tests.is_empty() {
            return code;
        }
    }
    code.push(step(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
    code
}

/// Falls through if `test` holds, and otherwise skips `rest` more steps.
fn check(test: Test, rest: usize) -> Vec<Step> {
    let low_word = |index| 16 + 8 * index;
    match test {
        Test::Among(index, mask, values) => {
            let mut code = vec![load(low_word(index))];
            code.extend((mask != u32::MAX).then(|| step(BPF_ALU | BPF_AND | BPF_K, mask)));
            code.extend(values.iter().zip((0..values.len()).rev()).map(|(&value, left)| {
                jump(BPF_JEQ, value, left, if left == 0 { rest } else { 0 })
            }));
            code
        }
        Test::Given(index) => vec![
            load(low_word(index)),
            jump(BPF_JEQ, 0, 0, 2),
            load(low_word(index) + 4),
            jump(BPF_JEQ, 0, rest, 0),
        ],
    }
}

fn give(action: Action) -> Step {
    let value = match action {
        Action::Notify => SECCOMP_RET_USER_NOTIF,
        Action::Return(errno) => SECCOMP_RET_ERRNO | errno.cast_unsigned(),
    };
    step(BPF_RET | BPF_K, value)
}

fn load(offset: u32) -> Step {
    step(BPF_LD | BPF_W | BPF_ABS, offset)
}

fn jump(condition: u32, value: u32, if_true: usize, if_false: usize) -> Step {
    // The tables are fixed, and a test compiles each of them.
    let near = |distance| u8::try_from(distance).expect("a jump of at most 255 steps");
    let Step(code, value, ..) = step(BPF_JMP | condition | BPF_K, value);
    Step(code, value, near(if_true), near(if_false))
}

fn step(code: u32, value: u32) -> Step {
    Step(u16::try_from(code).expect("codes have 16 bits"), value, 0, 0)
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
                    let wanted = rule.map_or(SECCOMP_RET_ALLOW, |rule| give(rule.2).1);
                    assert_eq!(run(&filter, AUDIT_ARCH, number, arguments), wanted, "{number}");
                }
            }
        }
    }

    #[test]
    fn newer_calls_and_other_architectures_do_not_exist() {
        let (filter, missing) = (compile([]), give(Action::Return(libc::ENOSYS)).1);
        let x32_open = 0x4000_0002;
        for number in [UNASSIGNED.start, LAST_KNOWN + 1, x32_open, u32::MAX] {
            assert_eq!(run(&filter, AUDIT_ARCH, number, [0; 6]), missing, "{number}");
        }
        let i386 = 0x4000_0003;
        assert_eq!(run(&filter, i386, 5, [0; 6]), missing);
        assert_eq!(run(&filter, AUDIT_ARCH, 5, [0; 6]), SECCOMP_RET_ALLOW);
    }
}
