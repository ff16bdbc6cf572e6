/* An MPI program for tests. Every rank prints its place in the world, and then does as argv[1] says. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static volatile sig_atomic_t terminated;

static void on_sigterm(int number) { terminated = number; }

static void await_file(const char *path) {
    while (access(path, F_OK)) usleep(20000);
}

int main(int argc, char **argv) {
    const char *act = argc > 1 ? argv[1] : "";
    char host[256];
    int rank, size, sum;
    if (!strcmp(act, "save")) signal(SIGTERM, on_sigterm);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    gethostname(host, sizeof host);
    printf("%d of %d, sum %d, on %s\n", rank, size, sum, host);
    fflush(stdout);
    if (!strcmp(act, "wait")) await_file(argv[2]);
    if (!strcmp(act, "abort") && rank == size - 1) MPI_Abort(MPI_COMM_WORLD, atoi(argv[2]));
    if (!strcmp(act, "exit") && rank == size - 1) _exit(atoi(argv[2]));
    if (!strcmp(act, "save")) { /* on SIGTERM rank 0 saves slowly, and the others leave at once */
        while (!terminated) usleep(20000);
        if (rank) _exit(1);
        await_file(argv[2]);
        puts("saved");
        return 0;
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    return 0;
}
