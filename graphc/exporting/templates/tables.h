// The form of what graphc planned. tables.c holds it.

// A size is a number, or else one of those that vary.
#define VARIES(number) (-1 - (number))
typedef struct { const char* name; i64 least, most; } Range;

// The guards of a family of sizes (runtime/bind.c). `free` says what its first registers hold.
typedef struct { const i64* free; i64 sizes; const i64* code; i64 instructions; } Family;

// A family that a shape rule refuses. Each MARK in the message stands for the next register of `shown`.
enum { MARK = 1 };
typedef struct { Family family; const char* message; const i64* shown; } Refusal;

// A slot is an input, a state, a weight or a constant, in that order.
typedef struct {
  Family family;
  int module;
  const i64 *script, *prologue;
  i64 input_count, output_count;
  const i64* inputs;    // slots
  const i64* shapes;    // registers: each axis of each output
  const i64* in_place;  // for each output, whether it is written over the state that it replaces
  i64 arena_bytes;      // a register
  i64 prepared_bytes;   // what the prologue leaves
  bool prepares_state;  // so that it has to run on every call
  i64 checks;
  const char* const* failures;  // for each status word
} Program;

// Its Programs compute the outputs and the next state; or a condition, which chooses a following route.
typedef struct {
  const Program* programs;
  int program_count;
  const Refusal* refusals;
  int refusal_count;
  int following[2];  // for false and for true; 0 if there is no condition
} Route;
