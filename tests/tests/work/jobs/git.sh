# shellcheck shell=sh

export GIT_AUTHOR_NAME=test GIT_AUTHOR_EMAIL=test@example.com GIT_AUTHOR_DATE='1700000000 +0000'
export GIT_COMMITTER_NAME=test GIT_COMMITTER_EMAIL=test@example.com GIT_COMMITTER_DATE='1700000000 +0000'

prepare() {
    git init -q -b main
    git config gc.reflogExpire never
    git config gc.reflogExpireUnreachable never
    git config pack.threads 1
    printf '.env\nclones\n' >.gitignore
    mkdir src docs
    seq 100 >src/numbers
    echo manual >docs/manual.md
    ln -s ../docs/manual.md src/manual
    git add .
    git commit -qm start
}

work() {
    git switch -qc side
    mkdir src/module
    echo side >src/module/side
    git add .
    git commit -qm side
    git switch -q main
    git mv src/numbers docs/numbers
    git commit -qm move
    git switch -q side
    git rebase -q main

    echo draft >>docs/manual.md
    git stash -q
    git status --short
    git stash pop -q
    git commit -qam draft

    git clone -q --no-hardlinks . clones/copy
    git worktree add -q clones/linked main
    git -C clones/copy fsck --no-progress
    git -C clones/copy log --format='%H %s'
    git status --short
}
