// What no kernel's result shows of csrc/runtime.cc. It prints a name and a number on each line.
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <thread>

#include "runtime.h"

using namespace burnjax;

constexpr Index kMebibyte = (1 << 20) / sizeof(float);

// Runs `work` on a helper, while the caller has nothing left to do.
void on_helper(const std::function<void()>& work) {
  const Threads threads{2, [](auto task) { std::thread(task).detach(); }};
  const auto caller = std::this_thread::get_id();
  std::atomic<int> started{0};
  threads.for_each(2, [&](Index) {
    for (++started; started < 2;) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (std::this_thread::get_id() != caller) work();
  });
}

long page_faults() {
  rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt;
}

long resident_mebibytes() {
  long mapped, resident;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * getpagesize() >> 20;
}

int main() {
  try {
    on_helper([] { throw 42; });
  } catch (int thrown) {
    std::printf("thrown %d\n", thrown);
  }

  const std::clock_t start = std::clock();
  on_helper([] { std::this_thread::sleep_for(std::chrono::milliseconds(300)); });
  std::printf("busy_milliseconds %ld\n", (std::clock() - start) * 1000 / CLOCKS_PER_SEC);

  const long resident = resident_mebibytes();
  {
    std::vector<Zeros> buffers;
    for (int i = 0; i < 6; ++i) buffers.emplace_back(64 * kMebibyte);
  }
  std::printf("kept_mebibytes %ld\n", resident_mebibytes() - resident);
  Buffer{kMebibyte};
  std::printf("beside_another_size %ld\n", resident_mebibytes() - resident);
  for (int i = 0; i < 300 && resident_mebibytes() > resident + 8; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  std::printf("after_a_pause %ld\n", resident_mebibytes() - resident);

  auto step = [] { const Zeros small(kMebibyte), large(4 * kMebibyte); };
  step();
  const long faults = page_faults();
  for (int i = 0; i < 10; ++i) step();
  std::printf("later_faults %ld\n", page_faults() - faults);
}
