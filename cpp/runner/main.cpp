// mc2_aclnn_runner: calls a saved case's aclnn symbol, with one process for each rank and rank r on device r.
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>

#include "runner/call.h"

namespace mc2 {
namespace {

constexpr int failed = 1, symbol_missing = 3, killed_by_signal = 128;

// Where the first rank of a group leaves its root info. It lies in memory that all the ranks share.
struct Mailbox {
    std::atomic<bool> full;
    RootInfo root;
};

Mailbox* shared_mailboxes(size_t count) {
    void* memory = mmap(nullptr, std::max<size_t>(count, 1) * sizeof(Mailbox), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::runtime_error(std::string("mmap: ") + std::strerror(errno));
    return static_cast<Mailbox*>(memory);
}

std::vector<std::string> groups_in_call(const Manifest& manifest) {
    std::vector<std::string> names;
    for (const Line& argument : manifest.lines("argument")) {
        if (argument.text("type") == "group") names.push_back(argument.text("value"));
    }
    return names;
}

void run_rank(const std::vector<Manifest>& ranks, size_t rank, Mailbox* mailboxes) {
    const Manifest& manifest = ranks[rank];
    Cann cann(static_cast<int32_t>(rank));
    cann.address(manifest.line("call").text("symbol"));
    std::map<std::string, std::string> communicators;
    for (const std::string& group : groups_in_call(ranks[0])) {
        const Sizes members = manifest.group(group);
        const auto own = std::find(members.begin(), members.end(), rank);
        if (own == members.end() || members[0] >= ranks.size())
            throw std::runtime_error("a group has the wrong ranks");
        Mailbox& mailbox = mailboxes[members[0]];
        if (own == members.begin()) {
            cann.check("HcclGetRootInfo", &mailbox.root);
            mailbox.full = true;
        }
        while (!mailbox.full) usleep(1000);
        communicators[group] =
            cann.join(mailbox.root, members.size(), static_cast<size_t>(own - members.begin()));
        mailboxes += ranks.size();
    }
    call_operator(cann, manifest, communicators);
    cann.close();
}

int exit_status_of_rank(const std::vector<Manifest>& ranks, size_t rank, Mailbox* mailboxes) {
    try {
        run_rank(ranks, rank, mailboxes);
        return 0;
    } catch (const std::exception& error) {
        std::fprintf(stderr, "rank %zu: %s\n", rank, error.what());
        return dynamic_cast<const MissingSymbol*>(&error) ? symbol_missing : failed;
    }
}

int run_ranks(const std::vector<Manifest>& ranks) {
    Mailbox* mailboxes = shared_mailboxes(groups_in_call(ranks[0]).size() * ranks.size());
    const pid_t parent = getpid();
    std::map<pid_t, size_t> running;
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
        const pid_t child = fork();
        if (child < 0) throw std::runtime_error(std::string("fork: ") + std::strerror(errno));
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            _exit(getppid() == parent ? exit_status_of_rank(ranks, rank, mailboxes) : failed);
        }
        running[child] = rank;
    }
    int result = 0, status = 0;
    for (pid_t child; (child = wait(&status)) > 0;) {
        const size_t rank = running[child];
        running.erase(child);
        if (!status || result) continue;
        if (WIFSIGNALED(status)) std::fprintf(stderr, "rank %zu: %s\n", rank, strsignal(WTERMSIG(status)));
        result = WIFEXITED(status) ? WEXITSTATUS(status) : killed_by_signal + WTERMSIG(status);
        // The others would wait for this rank until HCCL's timeout.
        for (const auto& other : running) kill(other.first, SIGKILL);
    }
    return result;
}

}  // namespace
}  // namespace mc2

int main(int count, char** arguments) {
    try {
        return mc2::run_ranks(mc2::read_manifests(mc2::Folders::from_arguments(count, arguments)));
    } catch (const std::exception& error) {
        std::fprintf(stderr, "%s\n", error.what());
        return mc2::failed;
    }
}
