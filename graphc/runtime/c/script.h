// Walking a script, for any device. A script is a run of the records below, and then the word END.
// A field that is a `Size` names the register that holds its value on this call.
#ifndef GRAPHC_SCRIPT_H
#define GRAPHC_SCRIPT_H
#include "runtime.h"

enum { END, LAUNCH, EXTERNAL, BANDED, REPEAT, CHECK };
typedef i64 Size;
typedef struct { i64 base; Size offset; } Address;  // with a negative base, just a number
typedef struct { i64 kind, kernel; Size tasks, block[2], shared_bytes; i64 count; Address arguments[]; } Launch;
typedef struct { i64 kind; Size tasks; i64 body_words, body[]; } Banded;  // with no tasks, its launches run one by one
typedef struct { i64 base; Address buffer; Size start, stride, shift, period; } Cursor;
typedef struct { i64 kind; Size steps; i64 count, body_words, may_be_left; Address stop; Cursor cursors[]; } Repeat;  // then its body
typedef struct { i64 kind, number; Address failed; } Check;

typedef struct {
  i64 (*launch)(const Launch*, graphc_call*);  // whose arguments are in the call's
  i64 (*read_flag)(i64 address, const graphc_call*, bool* flag);
  void (*launch_banded)(const Banded*, graphc_call*);
} Device;

static inline i64 resolve(Address address, const graphc_call* call) {
  return (address.base < 0 ? 0 : call->bases[address.base]) + call->registers[address.offset];
}

// Returns the next record.
static inline const i64* fill_arguments(const Launch* launch, const graphc_call* call, i64* arguments) {
  for (i64 i = 0; i < launch->count; ++i) arguments[i] = resolve(launch->arguments[i], call);
  return (const i64*)(launch->arguments + launch->count);
}

static i64 walk(const i64* script, graphc_call* call, const Device* device);

static i64 repeat(const Repeat* loop, graphc_call* call, const Device* device) {
  const i64* const value = call->registers;
  const Cursor* const end = loop->cursors + loop->count;
  for (i64 t = 0, outcome; t < value[loop->steps]; ++t) {
    bool stopped = false;
    if (loop->stop.base >= 0 && (outcome = device->read_flag(resolve(loop->stop, call), call, &stopped))) return outcome;
    if (stopped) break;
    for (const Cursor* c = loop->cursors; c < end; ++c) {
      const i64 place = t + value[c->shift] > 0 ? (t + value[c->shift]) % value[c->period] : 0;
      call->bases[c->base] = resolve(c->buffer, call) + value[c->start] + place * value[c->stride];
    }
    if ((outcome = walk((const i64*)end, call, device))) return outcome;
    if (loop->may_be_left && call->interrupted && call->interrupted(call)) return GRAPHC_INTERRUPTED;
  }
  return GRAPHC_DONE;
}

static i64 walk(const i64* script, graphc_call* call, const Device* device) {
  i64 outcome = GRAPHC_DONE;
  while (*script != END && outcome == GRAPHC_DONE) {
    if (*script == CHECK) {  // only a device whose memory is the host's has these
      const Check* const check = (const Check*)script;
      if (*(const int*)resolve(check->failed, call)) outcome = GRAPHC_CHECK_FAILED | check->number << GRAPHC_DETAIL;
      script = (const i64*)(check + 1);
    } else if (*script == BANDED) {
      const Banded* const banded = (const Banded*)script;
      if (call->registers[banded->tasks]) device->launch_banded(banded, call);
      else outcome = walk(banded->body, call, device);
      script = banded->body + banded->body_words;
    } else if (*script == REPEAT) {
      const Repeat* const loop = (const Repeat*)script;
      outcome = repeat(loop, call, device);
      script = (const i64*)(loop->cursors + loop->count) + loop->body_words;
    } else {
      const Launch* const launch = (const Launch*)script;
      script = fill_arguments(launch, call, call->arguments);
      if (launch->kind == LAUNCH) outcome = device->launch(launch, call);
      else if (!call->external(launch->kernel, call->arguments, call->context)) outcome = GRAPHC_EXTERNAL_FAILED;
    }
  }
  return outcome;
}
#endif
