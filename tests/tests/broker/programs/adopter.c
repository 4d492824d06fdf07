// Runs its arguments. Prints their status, and how many processes they left for it to collect.
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int count, char **words) {
    int status, orphans = 0;
    if (count < 2 || prctl(PR_SET_CHILD_SUBREAPER, 1)) return 1;
    pid_t child = fork();
    if (child == 0) _exit(execv(words[1], words + 1));
    waitpid(child, &status, 0);
    while (wait(NULL) > 0) orphans++;
    printf("%d %d", WEXITSTATUS(status), orphans);
}
