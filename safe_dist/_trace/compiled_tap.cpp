// The compiled tap is a cache in front of the Python tap: compiled.py says how the two meet.
//
// It keeps no record of its own. It changes the recorder's Python objects as recorder.py would,
// with the GIL held, and hands whatever is new, unusual or failing to Python.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <chrono>
#include <cstring>
#include <map>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#if PY_VERSION_HEX < 0x030C0000
#include <structmember.h>
#endif
#if PY_VERSION_HEX < 0x030B0000
#include <frameobject.h>
#define PyFrame_GetLasti(frame) ((frame)->f_lasti * 2)
#endif

// An attribute is found fastest by an interned name, and a slot by its place in the object.
#define NAME(word)                                                   \
  ([] {                                                              \
    static PyObject* const name = PyUnicode_InternFromString(#word); \
    return name;                                                     \
  }())
#define SLOT(word)           \
  ([]() -> Slot& {           \
    static Slot slot(#word); \
    return slot;             \
  }())
#define GET(owner, word) SLOT(word).get(owner)
#define SET(owner, word, value) SLOT(word).set(owner, value)
#define ATTRIBUTE(owner, word) checked(PyObject_GetAttr(py::handle(owner).ptr(), NAME(word)))
#define CALL(owner, word, ...) call_method(NAME(word), owner __VA_OPT__(, ) __VA_ARGS__)

namespace {

namespace py = pybind11;
using py::handle;
using py::object;
using torch::jit::Stack;

// These repeat _model/digest.py, _journal/layout.py, groups.py and sites.py.
constexpr uint64_t MODULUS = (1ULL << 61) - 1;
constexpr uint64_t MULTIPLIER = 1000003;
constexpr int64_t MARK_EVERY = 128;
constexpr int64_t RECORDS = 1 << 15;
constexpr int64_t RECORDS_AT = 64 + 3 * (1 << 18);
constexpr int64_t RECENT = 256;
constexpr int DEEPEST = 120;

struct Record {
  int64_t serial, position;
  uint64_t before, after;
  double started, ended;
  int64_t description;
  uint32_t group, steps, forwards, padding;
};
static_assert(sizeof(Record) == 72 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

// This is a row of shelf.py.
struct Row {
  int64_t serial, number, position;
  uint64_t before;
  double started;
  int64_t steps, forwards;
  uint64_t thread, stream, join_stream;
  int64_t join_serial;
};

enum GaugeField : uint8_t { IS_CAPTURING, NUMBER, STREAM };
enum ShortcutField : uint8_t { TRACE, SETTINGS, SERVES, DESCRIPTIONS };
enum HeadField : uint8_t { CALLS, DIGEST, SITE_SUM, BALANCE, HEAD_FIELDS };

constexpr c10::DispatchKeySet BELOW(c10::DispatchKeySet::FULL_AFTER,
                                    c10::DispatchKey::BackendSelect);

// The GIL guards these. The references are never given back, since a thread may outlive Python.
struct {
  handle Current, blank_call, blank_ticket, Head, activity, this_thread, recover, wait_failed,
      blocked_in;
} python;
uint64_t hits = 0;
PyThreadState* main_state = nullptr;
uint64_t main_ident = 0;

// Python's objects

void check(int status) {
  if (status < 0) throw py::error_already_set();
}

object checked(PyObject* made) {
  if (made == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<object>(made);
}

// This is a name in `__slots__`. It remembers where that lies in the class that it saw last.
class Slot {
 public:
  constexpr explicit Slot(const char* name) : name_(name) {}

  C10_ALWAYS_INLINE object get(handle owner) {
    PyObject* value = in(owner);
    return value != nullptr ? py::reinterpret_borrow<object>(value) : unset(owner);
  }

  void set(handle owner, handle value) {
    Py_XDECREF(std::exchange(in(owner), value.inc_ref().ptr()));
  }

 private:
  PyObject*& in(handle owner) {
    if (Py_TYPE(owner.ptr()) != type_) find(Py_TYPE(owner.ptr()));
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(owner.ptr()) + offset_);
  }

  C10_NOINLINE object unset(handle owner) const { return owner.attr(name_); }

  C10_NOINLINE void find(PyTypeObject* type) {
    const object member = handle(reinterpret_cast<PyObject*>(type)).attr(name_);
    if (!Py_IS_TYPE(member.ptr(), &PyMemberDescr_Type)) throw py::type_error(name_);
    offset_ = reinterpret_cast<PyMemberDescrObject*>(member.ptr())->d_member->offset;
    Py_INCREF(type);
    type_ = type;
  }

  const char* name_;
  PyTypeObject* type_ = nullptr;
  Py_ssize_t offset_ = 0;
};

template <typename... Handles>
object call_method(PyObject* name, const Handles&... owner_and_arguments) {
  const std::array all = {handle(owner_and_arguments).ptr()...};
  return checked(PyObject_VectorcallMethod(name, all.data(), all.size(), nullptr));
}

// This copies an object whose fields are all slots, since its `__init__` would cost a frame.
object copy_of(handle model) {
  PyTypeObject* type = Py_TYPE(model.ptr());
  object copy = checked(type->tp_alloc(type, 0));
  for (const PyMemberDef* member = type->tp_members; member->name != nullptr; ++member) {
    const size_t place = member->offset / sizeof(PyObject*);
    PyObject* value = reinterpret_cast<PyObject**>(model.ptr())[place];
    reinterpret_cast<PyObject**>(copy.ptr())[place] = Py_NewRef(value);
  }
  return copy;
}

object from(uint64_t value) { return checked(PyLong_FromUnsignedLong(value)); }
object id_of(const void* address) { return from(reinterpret_cast<uintptr_t>(address)); }
int64_t number(handle value) { return PyLong_AsLong(value.ptr()); }
uint64_t bits(handle value) { return PyLong_AsUnsignedLongMask(value.ptr()); }
bool truth(handle value) {
  return value.ptr() == Py_True || (value.ptr() != Py_False && PyObject_IsTrue(value.ptr()) > 0);
}

handle field(handle tuple, int place) { return PyTuple_GET_ITEM(tuple.ptr(), place); }

object find(handle dict, handle key) {
  return py::reinterpret_borrow<object>(PyDict_GetItem(dict.ptr(), key.ptr()));
}

void put(handle dict, handle key, handle value) {
  check(PyDict_SetItem(dict.ptr(), key.ptr(), value.ptr()));
}

void drop(handle dict, handle key, handle value) {
  if (PyDict_GetItem(dict.ptr(), key.ptr()) == value.ptr()) {
    check(PyDict_DelItem(dict.ptr(), key.ptr()));
  }
}

// Python gets the exception in flight as a function that raises it, translated as torch would.
py::cpp_function raise_again() {
  return py::cpp_function(
      [error = std::current_exception()](const py::args&) { std::rethrow_exception(error); });
}

class Locked {
 public:
  explicit Locked(handle recorder) : lock_(GET(recorder, _lock)) { CALL(lock_, acquire); }
  ~Locked() { Py_XDECREF(PyObject_CallMethodNoArgs(lock_.ptr(), NAME(release))); }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;

 private:
  object lock_;
};

// A call's key

void mix(uint64_t& key, uint64_t value) {
  const __uint128_t product = static_cast<__uint128_t>(key ^ value) * 0x9E3779B97F4A7C15ULL;
  key = (static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64)) + 0x632BE59BD9B4ULL;
}

// The answer is false for an argument that has no plain sizes.
bool mix_argument(uint64_t& key, const c10::IValue& value) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined() || tensor.is_nested() ||
        tensor.unsafeGetTensorImpl()->is_python_dispatch() ||
        tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
      return false;
    }
    mix(key, tensor.key_set().raw_repr());
    mix(key, static_cast<uint64_t>(tensor.scalar_type()) << 32 | tensor.dim());
    for (const int64_t size : tensor.sizes()) mix(key, size);
  } else if (value.isList()) {
    mix(key, value.toListRef().size());
    for (const c10::IValue& item : value.toListRef()) {
      if (!mix_argument(key, item)) return false;
    }
  } else if (value.isInt()) {
    mix(key, value.toInt());
  }
  return true;
}

void mix_stack(uint64_t& key, object frame) {
  for (int depth = 0; frame && depth < DEEPEST; ++depth) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    PyCodeObject* code = PyFrame_GetCode(raw);
    mix(key, reinterpret_cast<uintptr_t>(code));
    mix(key, PyFrame_GetLasti(raw));
    Py_DECREF(code);
    frame = py::reinterpret_steal<object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
}

// The main thread's state is known once that thread has made a call.
bool mix_main_stack(uint64_t& key, handle recorder) {
  if (main_ident != bits(ATTRIBUTE(ATTRIBUTE(recorder, sites), main))) return false;
  // A collection could let the main thread run while its frames are being read.
  const int collecting = PyGC_Disable();
  mix(key, DEEPEST);
  mix_stack(key, py::reinterpret_steal<object>(
                     reinterpret_cast<PyObject*>(PyThreadState_GetFrame(main_state))));
  if (collecting != 0) PyGC_Enable();
  return true;
}

// While Python has a call, it can ask for the call's key. A signal handler can make one inside.
thread_local std::optional<uint64_t> missed_key;

class Missed {
 public:
  explicit Missed(std::optional<uint64_t> key) : outer_(std::exchange(missed_key, key)) {}
  ~Missed() { missed_key = outer_; }
  Missed(const Missed&) = delete;
  Missed& operator=(const Missed&) = delete;

 private:
  std::optional<uint64_t> outer_;
};

template <typename Class>
c10::intrusive_ptr<Class> unbox(const c10::IValue& value) {
  return c10::static_intrusive_pointer_cast<Class>(value.toObjectRef().getSlot(0).toCapsule());
}

// The recorder's usual steps

template <typename Clock = std::chrono::system_clock>
double now() {
  const auto since = Clock::now().time_since_epoch();
  return std::chrono::duration<double>(since).count();
}

void write(handle journal, int64_t serial, size_t at, const void* data, size_t size) {
  Py_buffer memory;
  check(PyObject_GetBuffer(GET(journal, memory).ptr(), &memory, PyBUF_WRITABLE));
  char* ring = static_cast<char*>(memory.buf) + RECORDS_AT;
  std::memcpy(ring + serial % RECORDS * sizeof(Record) + at, data, size);
  PyBuffer_Release(&memory);
}

void tick() { SET(python.activity, ticks, from(number(GET(python.activity, ticks)) + 1)); }

uint64_t multiply_add(uint64_t first, uint64_t second, uint64_t addend) {
  return (static_cast<__uint128_t>(first) * second + addend) % MODULUS;
}

object next_head(handle before, handle what) {
  const uint64_t calls = number(field(before, CALLS)) + 1;
  const uint64_t digest = number(field(before, DIGEST));
  const uint64_t site_sum = number(field(before, SITE_SUM));
  std::array<object, HEAD_FIELDS> fields = {
      from(calls), from(multiply_add(digest, MULTIPLIER, number(GET(what, hash)))),
      from(multiply_add(calls, number(GET(what, site_hash)), site_sum)),
      checked(PyNumber_Add(field(before, BALANCE).ptr(), GET(what, balance).ptr()))};
  auto* type = reinterpret_cast<PyTypeObject*>(python.Head.ptr());
  object head = checked(type->tp_alloc(type, HEAD_FIELDS));
  for (int place = 0; place < HEAD_FIELDS; ++place) {
    PyTuple_SET_ITEM(head.ptr(), place, fields.at(place).release().ptr());
  }
  return head;
}

object begin(handle recorder, handle training, handle what, handle trace, handle frame) {
  object call = copy_of(python.blank_call);
  auto* top = reinterpret_cast<PyFrameObject*>(frame.ptr());
  const object journal = GET(recorder, journal);
  const object steps = GET(training, steps);
  const object forwards = GET(training, forwards);
  SET(call, description, what);
  SET(call, thread, from(PyThread_get_thread_ident()));
  SET(call, frame, id_of(top));
  SET(call, instruction, from(top != nullptr ? PyFrame_GetLasti(top) : 0));
  SET(call, steps, steps);
  SET(call, forwards, forwards);
  {
    const Locked locked(recorder);
    const object before = GET(trace, head);
    const object head = next_head(before, what);
    const Record record = {number(GET(journal, serial)) + 1,
                           number(field(head, CALLS)),
                           bits(field(before, DIGEST)),
                           bits(field(head, DIGEST)),
                           now(),
                           0.0,
                           number(GET(what, offset)),
                           static_cast<uint32_t>(number(GET(trace, number))),
                           static_cast<uint32_t>(number(steps)),
                           static_cast<uint32_t>(number(forwards)),
                           0};
    const object serial = from(record.serial);
    SET(journal, serial, serial);
    SET(call, before, before);
    SET(call, started, py::float_(record.started));
    SET(call, serial, serial);
    SET(call, position, field(head, CALLS));
    put(GET(recorder, pending), serial, call);
    SET(trace, head, head);
    check(PyList_SetItem(GET(trace, recent).ptr(), record.position % RECENT, head.inc_ref().ptr()));
    if (record.position % MARK_EVERY == 0) {
      CALL(ATTRIBUTE(trace, marks), append, py::make_tuple(record.position, record.after));
    }
    write(journal, record.serial, 0, &record, sizeof(record));
  }
  SET(training, volume, GET(training, volume) + GET(what, volume));
  tick();
  return call;
}

void forget(handle recorder, handle call) {
  drop(GET(recorder, pending), GET(call, serial), call);
  if (const object work_id = GET(call, work_id); truth(work_id)) {
    drop(GET(recorder, _by_work), work_id, call);
    SET(call, work, Py_None);
  }
  if (const object output = GET(call, output_id); truth(output)) {
    drop(GET(recorder, by_output), output, call);
  }
}

void finish(handle recorder, handle call) {
  if (!GET(call, future).is_none() || !GET(call, weak_work).is_none()) {
    CALL(recorder, finish, call);
    return;
  }
  const object journal = GET(recorder, journal);
  const object serial = GET(call, serial);
  if (number(GET(journal, serial)) - number(serial) < RECORDS) {
    const double ended = now();
    write(journal, number(serial), offsetof(Record, ended), &ended, sizeof(ended));
  }
  SET(recorder, latest_success, GET(call, started));
  tick();
  if (const object what = GET(call, description); truth(GET(what, needs_all))) {
    const object trace = GET(what, trace);
    const object position = GET(call, position);
    if (number(position) > number(GET(trace, all_reached))) SET(trace, all_reached, position);
  }
  forget(recorder, call);
}

bool is_over(handle recorder, handle call) {
  const object work = GET(call, work);
  if (work.is_none()) return true;
  auto& native = work.cast<c10d::Work&>();
  if (!native.isCompleted()) return false;
  if (native.exception()) return truth(CALL(recorder, poll, call));
  finish(recorder, call);
  return true;
}

void follow(handle recorder, handle call, handle work, bool unawaited) {
  const object work_id = id_of(work.ptr());
  SET(call, work, work);
  SET(call, work_id, work_id);
  put(GET(recorder, _by_work), work_id, call);
  SET(call, entering, Py_False);
  const object followed = GET(recorder, _followed);
  if (!unawaited && !truth(followed)) return;
  const Locked locked(recorder);
  while (truth(followed) && is_over(recorder, checked(PySequence_GetItem(followed.ptr(), 0)))) {
    CALL(followed, popleft);
  }
  if (unawaited) CALL(followed, append, call);
}

// The answer is null if the gauge fails, as it then will again in Python.
object read(handle gauges, GaugeField gauge) {
  auto value = py::reinterpret_steal<object>(PyObject_CallNoArgs(field(gauges, gauge).ptr()));
  if (!value) PyErr_Clear();
  return value;
}

bool can_shelve(handle recorder, handle call, handle trace) {
  return !truth(GET(call, limit)) && GET(call, since).is_none() && !truth(GET(call, failed)) &&
         !truth(GET(trace, messages)) && find(GET(recorder, pending), GET(call, serial));
}

// A `join_serial` of zero says that no stream waits for the call.
void shelve(handle recorder, handle call, handle counted, handle stream, handle join_stream,
            int64_t join_serial) {
  const Row row = {number(GET(call, serial)),
                   number(counted),
                   number(GET(call, position)),
                   bits(field(GET(call, before), DIGEST)),
                   PyFloat_AsDouble(GET(call, started).ptr()),
                   number(GET(call, steps)),
                   number(GET(call, forwards)),
                   bits(GET(call, thread)),
                   bits(stream),
                   join_serial != 0 ? bits(join_stream) : 0,
                   join_serial};
  const object what = GET(call, description);
  const object rows = GET(what, rows);
  const Py_ssize_t size = PyByteArray_Size(rows.ptr());
  check(PyByteArray_Resize(rows.ptr(), size + Py_ssize_t{sizeof(row)}));
  std::memcpy(PyByteArray_AsString(rows.ptr()) + size, &row, sizeof(row));
  put(GET(GET(recorder, shelf), stocked), what, Py_None);
  forget(recorder, call);
}

bool count_in(handle recorder, handle call, bool synchronous) {
  const object what = GET(call, description);
  const object trace = GET(what, trace);
  const object backend = GET(trace, backend);
  const object gauges = GET(backend, gauges);
  const bool by_reducer = truth(GET(what, by_reducer));
  const bool work_is_unused = by_reducer || truth(GET(what, functional));
  if (gauges.is_none() ||
      !(synchronous || (work_is_unused && truth(GET(backend, counter_moves)))) ||
      !truth(GET(trace, completion_known)) || truth(GET(recorder, stopping)) ||
      truth(ATTRIBUTE(GET(GET(recorder, device_queue), batches), open)) ||
      !read(gauges, IS_CAPTURING).is(handle(Py_False))) {
    return false;
  }
  const object counted = read(gauges, NUMBER);
  const object stream = read(gauges, STREAM);
  if (!counted || !stream || !can_shelve(recorder, call, trace)) return false;
  if (synchronous || by_reducer) {
    shelve(recorder, call, counted, stream, stream, synchronous ? number(GET(call, serial)) : 0);
  } else {
    const object ticket = copy_of(python.blank_ticket);
    SET(ticket, number, counted);
    SET(ticket, issued, py::float_(now<std::chrono::steady_clock>()));
    SET(call, stream, stream);
    SET(call, ticket, ticket);
  }
  SET(call, entering, Py_False);
  return true;
}

void waited_for(handle recorder, handle call) {
  const object trace = GET(GET(call, description), trace);
  if (!truth(GET(trace, on_device))) return finish(recorder, call);
  const object gauges = GET(GET(trace, backend), gauges);
  const object ticket = GET(call, ticket);
  const bool counted = !gauges.is_none() && !ticket.is_none() && GET(ticket, outcome).is_none();
  const object stream = counted && GET(call, join).is_none() ? read(gauges, STREAM) : object();
  if (stream && can_shelve(recorder, call, trace)) {
    const int64_t serial = number(GET(GET(recorder, journal), serial));
    shelve(recorder, call, GET(ticket, number), GET(call, stream), stream, serial);
  } else {
    CALL(recorder, waited_for, call);
  }
}

// This is the number of dispatcher.storage_id.
uintptr_t storage_id(const c10::IValue& output) {
  const at::Tensor& tensor = (output.isList() ? output.toListRef().at(0) : output).toTensor();
  if (!tensor.has_storage()) return 0;
  return reinterpret_cast<uintptr_t>(tensor.storage().unsafeGetStorageImpl());
}

// The kernels

class Tap {
 public:
  explicit Tap(const std::string& twin)
      : twin_(c10::Dispatcher::singleton().findSchemaOrThrow(twin.c_str(), "")),
        count_(twin_.schema().arguments().size()),
        group_(twin_.schema().argumentIndexWithName("process_group")),
        reduce_(twin_.schema().argumentIndexWithName("reduce_op")),
        async_(twin_.schema().argumentIndexWithName("async_op")) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    if (group_ && keys.has(c10::DispatchKey::Meta)) return op.redispatchBoxed(keys & BELOW, stack);
    const auto onward = [&] {
      const py::gil_scoped_release released;
      op.redispatchBoxed(keys & BELOW, stack);
    };
    std::optional<uint64_t> key;
    {
      const py::gil_scoped_acquire held;
      const object recorder = ATTRIBUTE(python.Current, recorder);
      if (recorder.is_none()) return onward();
      if (group_ ? call(recorder, *stack, key, onward) : wait(recorder, *stack, onward)) return;
    }
    const Missed missed(key);
    twin_.redispatchBoxed((keys & BELOW).add(c10::DispatchKey::BackendSelect), stack);
  }

 private:
  std::optional<uint64_t> key_of(c10::ArrayRef<c10::IValue> args, handle frame) const {
    auto key = static_cast<uint64_t>(reinterpret_cast<uintptr_t>(this));
    for (const c10::IValue& argument : args) {
      if (!mix_argument(key, argument)) return std::nullopt;
    }
    mix(key, reinterpret_cast<uintptr_t>(unbox<torch::CustomClassHolder>(args[*group_]).get()));
    if (reduce_) mix(key, unbox<c10d::ReduceOp>(args[*reduce_])->op_);
    mix(key, PyThread_get_thread_ident());
    mix(key, static_cast<uint64_t>(torch::autograd::get_current_graph_task_id() != -1));
    mix_stack(key, py::reinterpret_borrow<object>(frame));
    return key;
  }

  // The answer is null if Python has to see the call, and None if nobody does.
  static object description(handle recorder, uint64_t key, handle frame) {
    const object shortcuts = GET(recorder, shortcuts);
    object shortcut = find(shortcuts, from(key));
    if (shortcut.is_none()) {
      shortcut = mix_main_stack(key, recorder) ? find(shortcuts, from(key)) : object();
    }
    if (!shortcut || !field(shortcut, SETTINGS).is(GET(recorder, settings)) ||
        GET(field(shortcut, TRACE), group).is_none()) {  // Another group may have its address.
      return {};
    }
    const handle descriptions = field(shortcut, DESCRIPTIONS);
    const handle serves = field(shortcut, SERVES);
    if (!truth(descriptions)) return py::none();
    if (serves.is_none()) return find(descriptions, NAME());
    try {
      return find(descriptions, serves(frame ? frame : handle(Py_None)));
    } catch (const py::error_already_set&) {
      CALL(recorder, guarded, raise_again());
      return {};
    }
  }

  static bool is_usual(handle recorder, handle training) {
    const object state = ATTRIBUTE(python.this_thread, __dict__);
    bool communicates = false;
    PyObject* name = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(state.ptr(), &place, &name, &value) != 0;) {
      if (name == NAME(communicates)) {
        communicates = true;
      } else if (name != NAME(last_call) && truth(value)) {
        return false;
      }
    }
    return communicates && !(truth(GET(recorder, stopping)) || truth(GET(training, unusual)) ||
                             truth(GET(training, in_forward)));
  }

  template <typename Onward>
  bool call(handle recorder, Stack& stack, std::optional<uint64_t>& key, Onward onward) const {
    const auto args = torch::jit::last(stack, count_);
    const handle frame = reinterpret_cast<PyObject*>(PyEval_GetFrame());
    key = key_of(args, frame);
    const object what = key ? description(recorder, *key, frame) : object();
    if (what.is_none()) return onward(), true;
    const object training = GET(recorder, training);
    if (!what || !is_usual(recorder, training)) return false;
    const object trace = GET(what, trace);
    const bool on_device = truth(GET(trace, on_device));
    const bool synchronous = async_ && !args[*async_].toBool();
    if ((on_device || !synchronous) && !truth(GET(recorder, armed))) return false;
    const uintptr_t output = truth(GET(what, functional)) ? storage_id(args[0]) : 0;

    ++hits;
    const object call = begin(recorder, training, what, trace, frame);
    bool in_the_backend = false;
    try {
      const object stopwatch = GET(recorder, stopwatch);
      const bool timed = GET(call, serial) >= GET(stopwatch, due);
      if (timed) CALL(stopwatch, call_begins, call);
      in_the_backend = true;
      onward();
      in_the_backend = false;
      const auto work = unbox<c10d::Work>(stack.back());
      if (output != 0 && (on_device || work)) {
        SET(call, output_id, from(output));
        put(GET(recorder, by_output), from(output), call);
      }
      if (on_device) {
        if (!count_in(recorder, call, synchronous)) {
          CALL(recorder, submitted, call, py::cast(work), py::bool_(synchronous));
        }
      } else if (!work) {
        finish(recorder, call);
      } else {
        follow(recorder, call, py::cast(work), !synchronous && !truth(GET(what, opaque)));
      }
      if (timed) CALL(stopwatch, call_returned);
    } catch (const std::exception&) {
      python.recover(recorder, call, in_the_backend, raise_again());
    }
    return true;
  }

  // This is the kernel of `wait_tensor`.
  template <typename Onward>
  static bool wait(handle recorder, Stack& stack, Onward onward) {
    const object by_output = GET(recorder, by_output);
    if (!truth(by_output)) return onward(), true;
    const object call = find(by_output, from(storage_id(stack.back())));
    if (!call || !GET(GET(recorder, stopwatch), lap).is_none()) return false;
    SET(call, waiter, from(PyThread_get_thread_ident()));
    try {
      onward();
    } catch (const std::exception&) {
      python.blocked_in(recorder, call, raise_again());
    }
    SET(call, waiter, from(0));
    waited_for(recorder, call);
    return true;
  }

  c10::OperatorHandle twin_;
  size_t count_;
  std::optional<int> group_, reduce_, async_;
};

// The dispatcher frees this when the tap is taken out, perhaps while a thread is still in a call.
struct Kernel final : c10::OperatorKernel {
  explicit Kernel(const Tap& lasting) : tap(lasting) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    tap(op, keys, stack);
  }
  const Tap& tap;
};

auto& taps = *new std::map<std::string, Tap>;
auto& libraries = *new std::vector<torch::Library>;

void add_kernel(const std::string& space, const std::string& name, const std::string& twin) {
  const Tap& tap = taps.try_emplace(twin, twin).first->second;
  libraries.emplace_back(torch::Library::IMPL, space, c10::DispatchKey::BackendSelect, __FILE__, 0)
      .impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(tap)));
}

bool wait_natively(handle work) {
  auto& native = work.cast<c10d::Work&>();
  const py::gil_scoped_release released;
  return native.wait();
}

// The answer is null unless this is a plain wait for a collective that is being followed.
object wait_plainly(handle original, handle work) {
  const object recorder = ATTRIBUTE(python.Current, recorder);
  const object call =
      recorder.is_none() ? object() : find(GET(recorder, _by_work), id_of(work.ptr()));
  if (!call || !GET(call, work).is(work) || truth(GET(GET(call, description), is_message)) ||
      truth(GET(call, optional)) || !GET(GET(recorder, stopwatch), lap).is_none()) {
    return {};
  }
  SET(call, waiter, from(PyThread_get_thread_ident()));
  object result;
  try {
    // Unless another library has patched the method, torch's binding would only add its cost.
    result =
        PyInstanceMethod_Check(original.ptr()) ? py::bool_(wait_natively(work)) : original(work);
  } catch (const std::exception&) {
    SET(call, waiter, from(0));
    python.wait_failed(work, raise_again());
  }
  SET(call, waiter, from(0));
  finish(recorder, call);
  return result;
}

// This is `Work.wait`. The pair holds torch's own method and the Python tap's.
PyObject* wait(PyObject* pair, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  try {
    object result = count == 1 && names == nullptr ? wait_plainly(field(pair, 0), *args) : object();
    if (result) return result.release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  }
  return PyObject_Vectorcall(field(pair, 1).ptr(), args, count, names);
}

PyMethodDef wait_method = {"wait", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(wait)),
                           METH_FASTCALL | METH_KEYWORDS, nullptr};

}  // namespace

PYBIND11_MODULE(_safe_dist_tap, module) {
  module.def("prepare", [](const py::kwargs& given) {
    const auto kept = [&](const char* name) { return object(given[name]).release(); };
    python = {kept("Current"), kept("blank_call"),  kept("blank_ticket"),
              kept("Head"),    kept("activity"),    kept("this_thread"),
              kept("recover"), kept("wait_failed"), kept("blocked_in")};
  });
  module.def("add_kernel", add_kernel);
  module.def("remove_kernels", [] { libraries.clear(); });
  module.def("wait", [](handle original, handle in_python) {
    const py::tuple pair = py::make_tuple(original, in_python);
    return checked(PyInstanceMethod_New(checked(PyCFunction_New(&wait_method, pair.ptr())).ptr()));
  });
  module.def("key", [](handle recorder, bool with_main_thread) -> object {
    const uint64_t ident = PyThread_get_thread_ident();
    if (ident == bits(ATTRIBUTE(ATTRIBUTE(recorder, sites), main))) {
      main_ident = ident;
      main_state = PyThreadState_Get();
    }
    std::optional<uint64_t> key = missed_key;
    if (!key || (with_main_thread && !mix_main_stack(*key, recorder))) return py::none();
    return from(*key);
  });
  module.def("hits", [] { return hits; });
}
