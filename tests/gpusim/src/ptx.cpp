#include "ptx.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdio>

namespace gpusim::ptx {

std::optional<Type> type_named(std::string_view name) {
  static const std::map<std::string_view, Type> types = {
      {"pred", kPred},
      {"b8", {Kind::Bits, 8}},
      {"b16", kB16},
      {"b32", kB32},
      {"b64", kB64},
      {"u8", {Kind::Unsigned, 8}},
      {"u16", {Kind::Unsigned, 16}},
      {"u32", {Kind::Unsigned, 32}},
      {"u64", {Kind::Unsigned, 64}},
      {"s8", {Kind::Signed, 8}},
      {"s16", {Kind::Signed, 16}},
      {"s32", {Kind::Signed, 32}},
      {"s64", {Kind::Signed, 64}},
      {"f16", {Kind::Float, 16}},
      {"f32", kF32},
      {"f64", kF64},
      {"bf16", {Kind::BFloat, 16}},
  };
  const auto found = types.find(name);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Space> space_named(std::string_view name) {
  if (name == "reg") return Space::Register;
  if (name == "global") return Space::Global;
  if (name == "const") return Space::Const;
  if (name == "shared" || name == "shared::cta") return Space::Shared;
  if (name == "local") return Space::Local;
  if (name == "param") return Space::Param;
  return std::nullopt;
}

u64 Operand::bits_as(Type type) const {
  if (form == Real && real_bits == type.bits) return integer;
  const double value = form == Real ? real : integer;
  if (type == kF32) return bit_cast<u32>(static_cast<float>(value));
  if (type == kF64) return bit_cast<u64>(value);
  return integer;
}

namespace {

// A token is a word, a quoted string or a punctuation mark. Dots belong to words, as in `ld.global.f32`.
class Lexer {
 public:
  explicit Lexer(std::string_view text) : text_(text) { advance(); }

  bool done() const { return token_.empty(); }
  std::string_view peek() const { return token_; }

  std::string_view next() {
    if (done()) fail(CUDA_ERROR_INVALID_PTX, "the PTX ends too early");
    const std::string_view token = token_;
    advance();
    return token;
  }

  bool accept(std::string_view token) { return token_ == token && (advance(), true); }

  void expect(std::string_view token) {
    if (!accept(token)) unexpected();
  }

  [[noreturn]] void unexpected() const {
    fail(CUDA_ERROR_INVALID_PTX, "cannot parse the PTX at `", text_.substr(token_.data() - text_.data(), 60),
         "`");
  }

  void skip_line() {
    position_ = std::min(text_.find('\n', token_.data() - text_.data()), text_.size());
    advance();
  }

  // The text from `start` up to the next token.
  std::string_view since(const char* start) const { return {start, size_t(token_.data() - start)}; }

 private:
  char at(size_t index) const { return index < text_.size() ? text_[index] : '\0'; }
  size_t past(std::string_view end, size_t from) const {
    return std::min(text_.find(end, from), text_.size() - end.size()) + end.size();
  }
  static bool in_word(unsigned char c) {
    return std::isalnum(c) || c == '_' || c == '$' || c == '%' || c == '.';
  }

  void advance() {
    size_t& i = position_;
    for (;;) {
      if (std::isspace(u8(at(i)))) ++i;
      else if (at(i) == '/' && at(i + 1) == '/') i = past("\n", i);
      else if (at(i) == '/' && at(i + 1) == '*') i = past("*/", i + 2);
      else break;
    }
    const size_t start = i;
    if (at(i) == '"') i = past("\"", i + 1);
    else if (!in_word(at(i))) i += i < text_.size();
    else
      for (;;) {
        if (in_word(at(i))) ++i;
        else if (at(i) == ':' && at(i + 1) == ':') i += 2;
        else break;
      }
    token_ = text_.substr(start, i - start);
  }

  std::string_view text_, token_;
  size_t position_ = 0;
};

class Parser : Lexer {
 public:
  using Lexer::Lexer;

  Module module() {
    Module module;
    while (!done()) {
      if (accept(".target")) {
        const std::string_view target = peek();
        if (target.substr(0, 3) != "sm_") unexpected();
        std::from_chars(target.data() + 3, target.data() + target.size(), module.architecture);
        module.architecture_specific = target.back() == 'a';
        skip_line();
      } else if (accept(".version")) {
        std::sscanf(std::string(peek()).c_str(), "%d.%d", &module.major_version, &module.minor_version);
        skip_line();
      } else if (peek() == ".address_size" || peek() == ".file" || peek() == ".pragma") {
        skip_line();
      } else if (accept(".section")) {
        next();
        braced();
      } else if (accept(".visible") || accept(".extern") || accept(".weak") || accept(".common")) {
        // There is no linking, so linkage means nothing.
      } else if (peek() == ".entry" || peek() == ".func") {
        const Function parsed = function();
        if (!parsed.body.empty()) module.functions[parsed.name] = parsed;
      } else {
        declarations(module.variables);
      }
    }
    return module;
  }

  Body body() {
    Body body;
    for (int scope = -1; !done();) {
      if (accept("{")) {
        body.scopes.push_back({scope, {}});
        scope = body.scopes.size() - 1;
      } else if (accept("}")) {
        scope = body.scopes[scope].parent;
      } else if (peek() == ".loc") {
        skip_line();
      } else if (accept(".pragma")) {
        while (next() != ";") {
        }
      } else if (peek()[0] == '.') {
        declarations(body.scopes[scope].variables);
      } else {
        body.statements.push_back(statement());
        body.statements.back().scope = scope;
      }
    }
    return body;
  }

 private:
  bool at_number() const { return !done() && std::isdigit(u8(peek()[0])); }

  u64 digits(size_t prefix, int base) {
    const std::string_view text = peek().substr(prefix);
    u64 value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
    const std::string_view rest = text.substr(end - text.data());
    if (error != std::errc() || !(rest.empty() || rest == "U")) unexpected();
    next();
    return value;
  }

  Operand number() {
    const bool minus = accept("-");
    if (!at_number()) unexpected();
    const std::string_view text = peek();
    const char radix = text.size() > 1 && text[0] == '0' ? std::tolower(text[1]) : ' ';
    Operand number;
    if (radix == 'f') {
      number.real_bits = 32;
      number.integer = digits(2, 16) ^ u64 { minus } << 31;
      number.real = bit_cast<float>(u32(number.integer));
    } else if (radix == 'd' || text.find('.') != text.npos) {
      const u64 bits = radix == 'd' ? digits(2, 16) : bit_cast<u64>(std::stod(std::string(next())));
      number.real_bits = 64;
      number.integer = bits ^ u64{minus} << 63;
      number.real = bit_cast<double>(number.integer);
    } else {
      const u64 value = radix == 'x'   ? digits(2, 16)
                        : radix == 'b' ? digits(2, 2)
                                       : digits(0, std::isdigit(radix) ? 8 : 10);
      number.integer = minus ? -value : value;
    }
    number.form = number.real_bits ? Operand::Real : Operand::Integer;
    return number;
  }

  std::vector<Operand> operands_until(std::string_view close) {
    std::vector<Operand> items;
    while (!accept(close)) {
      if (!items.empty()) expect(",");
      items.push_back(operand());
    }
    return items;
  }

  Operand operand() {
    if (at_number() || peek() == "-") return number();
    Operand result;
    if (peek() == "{" || peek() == "(") {
      result.form = Operand::List;
      result.items = operands_until(next() == "{" ? "}" : ")");
    } else if (accept("[")) {
      result = operand();
      result.form = Operand::Address;
      expect("]");
    } else {
      result.negated = accept("!");
      result.name = next();
      if (result.name == "generic" && accept("(")) {  // a global's generic address is its own
        result.name = next();
        expect(")");
      }
      if (accept("+") || peek() == "-") result.integer = number().integer;
      if (accept("|")) {
        Operand pair;
        pair.form = Operand::List;
        pair.items = {result, operand()};
        return pair;
      }
    }
    return result;
  }

  Statement statement() {
    Statement statement;
    const char* start = peek().data();
    if (accept("@")) statement.guard = operand();
    statement.name = next();
    if (accept(":")) {
      statement.form = accept(".branchtargets") ? Statement::BranchTargets : Statement::Label;
      if (statement.form == Statement::Label) return statement;
    }
    statement.operands = operands_until(";");
    statement.text = since(start);
    statement.text = statement.text.substr(0, statement.text.find(';'));
    return statement;
  }

  // What comes before the names: `.shared .align 4 .b8`.
  Variable attributes() {
    Variable variable;
    const std::optional<Space> space = done() ? std::nullopt : space_named(peek().substr(1));
    if (!space) unexpected();
    variable.space = *space;
    next();
    while (!done() && peek()[0] == '.') {
      if (accept(".align")) {
        variable.align = number().integer;
      } else if (peek().substr(0, 4) == ".ptr") {  // describes the pointee, up to the name
        while (!done() && (peek()[0] == '.' || at_number())) next();
      } else if (const std::optional<Type> type = type_named(peek().substr(1))) {
        variable.type = *type;
        next();
      } else if (!accept(".f16x2") && !accept(".bf16x2")) {  // these are 32 bits, the default
        unexpected();
      }
    }
    variable.bytes = variable.type.bytes();
    if (!variable.align) variable.align = variable.bytes;
    return variable;
  }

  Variable declarator(Variable variable) {
    variable.name = next();
    if (accept("<")) {
      variable.numbered = true;
      number();
      expect(">");
    }
    while (accept("[")) {
      variable.bytes *= peek() == "]" ? 0 : number().integer;
      expect("]");
    }
    if (accept("=")) {
      variable.initial = accept("{") ? operands_until("}") : std::vector{operand()};
      variable.bytes = std::max<u64>(variable.bytes, variable.initial.size() * variable.type.bytes());
    }
    return variable;
  }

  void declarations(std::vector<Variable>& variables) {
    const Variable common = attributes();
    do variables.push_back(declarator(common));
    while (accept(","));
    expect(";");
  }

  std::vector<Variable> parameter_list() {
    std::vector<Variable> parameters;
    if (!accept("(")) return parameters;
    while (!accept(")")) {
      if (!parameters.empty()) expect(",");
      parameters.push_back(declarator(attributes()));
    }
    return parameters;
  }

  Dim3 dimensions() {
    Dim3 size = {1, 1, 1};
    for (u32& extent : size) {
      extent = number().integer;
      if (!accept(",")) break;
    }
    return size;
  }

  std::string_view braced() {
    const char* start = peek().data();
    expect("{");
    const char* end = start;
    for (int depth = 1; depth;) {
      const std::string_view token = next();
      depth += (token == "{") - (token == "}");
      end = token.data() + token.size();
    }
    return {start, size_t(end - start)};
  }

  Function function() {
    Function function;
    function.is_kernel = next() == ".entry";
    function.results = parameter_list();
    function.name = next();
    function.parameters = parameter_list();
    while (peek() != "{") {
      if (accept(";")) return function;
      if (accept(".maxntid")) function.max_threads = volume(dimensions());
      else if (accept(".reqntid")) function.required_block = dimensions();
      else if (accept(".minnctapersm") || accept(".maxnreg")) number();
      else expect(".noreturn");
    }
    function.body = braced();
    return function;
  }
};

}  // namespace

Module parse_module(std::string_view text) { return Parser(text).module(); }
Body parse_body(std::string_view text) { return Parser(text).body(); }

}  // namespace gpusim::ptx
