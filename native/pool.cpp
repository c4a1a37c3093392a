#include "pool.h"

#include <algorithm>
#include <cfenv>
#include <chrono>
#include <stdexcept>

#include "data.h"

namespace truestep {
namespace {

using namespace std::chrono_literals;

constexpr int kTeamThreads = 8;
// Spinning spans the gaps within a step. Polling, which gives the core to any other thread that wants it,
// spans those between steps.
constexpr auto kSpin = 50us, kPoll = 2000us;
constexpr size_t kReadAheadBytes = 128 << 10;  // well within an L2 cache

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition>
bool wait_for(std::chrono::microseconds limit, Condition ready) {
  for (const auto start = std::chrono::steady_clock::now();;) {
    for (int i = 0; i < 16; ++i) {
      if (ready()) return true;
      relax();
    }
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited >= limit) return false;
    if (waited >= kSpin) std::this_thread::yield();
  }
}

std::vector<Domain> by_node(std::vector<Domain> domains) {
  if (domains.empty() ||
      std::ranges::any_of(domains, [](const Domain& domain) { return domain.threads < 1; })) {
    throw std::invalid_argument("every domain needs a thread");
  }
  std::ranges::stable_sort(domains, {}, &Domain::node);
  return domains;
}

}  // namespace

Pool::Pool(std::vector<Domain> domains) : domains_(by_node(std::move(domains))) {
  int threads = 0, teams = 0;
  for (const Domain& domain : domains_)
    threads += domain.threads, teams += ceil_div(domain.threads, kTeamThreads);
  shares_ = std::vector<Share>(threads), teams_ = std::vector<Team>(teams);
  threads = teams = 0;
  for (const Domain& domain : domains_) {
    for (int left = domain.threads; left > 0; left -= kTeamThreads, ++teams) {
      Team& team = teams_[teams];
      team.first = threads, team.last = threads + std::min(left, kTeamThreads), team.domain = &domain;
      while (threads < team.last) shares_[threads++].team = teams;
    }
  }
  try {
    for (int thread = 1; thread < threads; ++thread) {
      const Pinned pinned(teams_[shares_[thread].team].domain->cpus);  // which a new thread inherits
      workers_.emplace_back(&Pool::serve, this, thread);
    }
  } catch (...) {
    stop();
    throw;
  }
}

void Pool::stop() {
  stopping_ = true;
  ++alarms_;
  alarms_.notify_all();
  for (std::thread& worker : workers_) worker.join();
  workers_.clear();
}

int Pool::node_of(int index, int count) const {
  return teams_[shares_[int64_t{index} * threads() / count].team].domain->node;
}

void Pool::read_ahead(std::span<const std::span<const std::byte>> runs) {
  if (runs.empty() || runs.size() > ahead_.begins.size()) return;
  constexpr auto kRelaxed = std::memory_order_relaxed;
  for (size_t i = 0; i < runs.size(); ++i)
    ahead_.begins[i].store(reinterpret_cast<uintptr_t>(runs[i].data()), kRelaxed);
  ahead_.runs.store(runs.size(), kRelaxed), ahead_.bytes.store(runs[0].size(), kRelaxed);
  ++ahead_.version;
}

// A count from an earlier round stands for none.
int Pool::next_task(int owner, uint64_t taken, uint64_t round) const {
  const int index =
      first_task(owner, round) + (taken >> 32 == round >> 32 ? static_cast<uint32_t>(taken) : 0);
  return index < first_task(owner + 1, round) ? index : -1;
}

int Pool::upcoming(int thread) const {
  const uint64_t round = round_.load(std::memory_order_relaxed);
  return next_task(thread, shares_[thread].taken.load(std::memory_order_relaxed), round);
}

int Pool::take(int owner, uint64_t round) {
  std::atomic<uint64_t>& taken = shares_[owner].taken;
  // If the round ends after this test, its last task has changed `taken`, and the exchange fails.
  for (uint64_t seen = taken; round_ == round;) {
    const int index = next_task(owner, seen, round);
    if (index < 0) break;
    if (taken.compare_exchange_weak(seen, round >> 32 << 32 | (index + 1 - first_task(owner, round))))
      return index;
  }
  return -1;
}

void Pool::drain(Team& team, int thread, uint64_t round) {
  const int size = team.last - team.first, start = thread >= team.first ? thread - team.first : thread;
  int finished = 0;
  for (int i = 0; i < size; ++i) {
    // The round cannot end while a task is uncounted, so task_ is current.
    for (int index; (index = take(team.first + (start + i) % size, round)) >= 0; ++finished)
      call_(task_, index, thread);
  }
  if (teams_.size() > 1) team.drained.store(round >> 32, std::memory_order_relaxed);
  const int total = first_task(team.last, round) - first_task(team.first, round);
  if (finished == 0 || team.finished.fetch_add(finished) + finished < total) return;
  team.finished.store(0, std::memory_order_relaxed);
  unfinished_.fetch_sub(total, std::memory_order_release);
}

void Pool::work(int thread, uint64_t round, bool on_any_node) {
  const int own = shares_[thread].team;
  for (size_t i = 0; i < teams_.size(); ++i) {
    Team& team = teams_[(own + i) % teams_.size()];
    if (!on_any_node && team.domain->node != teams_[own].domain->node) continue;
    if (i == 0 || team.drained.load(std::memory_order_relaxed) != round >> 32) drain(team, thread, round);
  }
}

void Pool::dispatch(int count) {
  const uint32_t number = rounds() + 1;
  // Once the numbers wrap, a share that has lain idle could take its old count for a current one.
  for (size_t i = 0; number == 0 && i < shares_.size(); ++i) shares_[i].taken = uint64_t{~number} << 32;
  const uint64_t round = uint64_t{number} << 32 | count;
  unfinished_.store(count, std::memory_order_relaxed);
  round_ = round;
  if (sleepers_) {
    ++alarms_;
    alarms_.notify_all();
  }
  work(0, round, false);
  const auto done = [&] { return unfinished_.load(std::memory_order_acquire) == 0; };
  if (wait_for(kSpin, done)) return;
  // A whole node's workers may be put aside, or stopped.
  for (Team& team : teams_) drain(team, 0, round);
  while (!wait_for(kPoll, done)) std::this_thread::yield();
}

void Pool::serve(int thread) {
  std::fesetenv(FE_DFL_ENV);  // threads inherit flush-to-zero, which some libraries turn on
  int version = 0;
  uintptr_t next = 0, end = 0;
  for (uint64_t seen = 0; !stopping_;) {
    const auto called = [&] { return round_ != seen || stopping_; };
    const auto read_until_called = [&] {
      while (!called()) {
        if (const int latest = ahead_.version; latest != version) {
          const size_t runs = ahead_.runs, share = ahead_.bytes / threads(), place = thread * runs;
          version = latest, next = ahead_.begins[place / threads()] + place % threads() * share;
          end = next + std::min(share * runs, kReadAheadBytes);
        }
        if (next >= end) return false;
        for (int line = 0; line < 16; ++line, next += 64)
          __builtin_prefetch(reinterpret_cast<void*>(next), 0, 2);
      }
      return true;
    };
    if (!wait_for(kPoll, read_until_called)) {
      ++sleepers_;
      for (int alarms = alarms_; !called(); alarms = alarms_) alarms_.wait(alarms);
      --sleepers_;
    }
    seen = round_;
    work(thread, seen, false);
    // Another node's tasks are left to it, as their weights lie there, unless it falls well behind.
    if (spans_nodes() && !wait_for(kSpin, read_until_called)) work(thread, seen, true);
  }
}

}  // namespace truestep
