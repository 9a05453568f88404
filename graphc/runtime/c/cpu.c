// Running a script on the CPU. The caller's stack may be small, so all that grows with the plan is in the call.
#include "pool.h"
#include "script.h"

static i64 cpu_launch(const Launch* launch, graphc_call* call) {
  graphc_spread(call->kernels[launch->kernel], call->arguments, call->registers[launch->tasks], call->context);
  return GRAPHC_DONE;
}

static i64 cpu_read_flag(i64 address, const graphc_call* call, bool* flag) {
  *flag = *(const volatile char*)address;
  return GRAPHC_DONE;
}

// A kernel that runs several. Its arguments are each one's address, count of arguments and arguments, then END.
static void band(const i64* arg, i64 task, i64 tasks, void* scratch) {
  for (; *arg != END; arg += 2 + arg[1]) ((Kernel*)arg[0])(arg + 2, task, tasks, scratch);
}

static void cpu_launch_banded(const Banded* banded, graphc_call* call) {
  i64* arg = call->arguments;
  for (const i64* script = banded->body; *script != END; arg += 2 + arg[1]) {
    const Launch* const next = (const Launch*)script;
    arg[0] = (i64)call->kernels[next->kernel], arg[1] = next->count;
    script = fill_arguments(next, call, arg + 2);
  }
  *arg = END;
  graphc_spread(band, call->arguments, call->registers[banded->tasks], call->context);
}

i64 graphc_run_cpu(const i64* script, graphc_call* call) {
  static const Device cpu = {cpu_launch, cpu_read_flag, cpu_launch_banded};
  return walk(script, call, &cpu);
}
