/* Pickle protocol 5 for plain data; see plain_pickle.py. The opcodes have pickletools' names.
   No Python code runs while an object is written, so the GIL guards the writer's static state. */

#include <stdint.h>
#include <string.h>

enum {
    PROTO = 0x80, FRAME = 0x95, STOP = '.', MARK = '(', MEMOIZE = 0x94, BINGET = 'h',
    LONG_BINGET = 'j', NONE = 'N', NEWTRUE = 0x88, NEWFALSE = 0x89, BININT1 = 'K', BININT2 = 'M',
    BININT = 'J', LONG1 = 0x8a, BINFLOAT = 'G', SHORT_BINUNICODE = 0x8c, BINUNICODE = 'X',
    SHORT_BINBYTES = 'C', BINBYTES = 'B', EMPTY_TUPLE = ')', TUPLE = 't', TUPLE1 = 0x85,
    TUPLE2 = 0x86, TUPLE3 = 0x87, EMPTY_LIST = ']', APPEND = 'a', APPENDS = 'e', EMPTY_DICT = '}',
    SETITEM = 's', SETITEMS = 'u',
};
enum { BATCH = 1000, HEADER = 11, LONGEST = 65000, DEEPEST = 50, SLOTS = 1024 };

static unsigned char output[LONGEST + 256], *next; /* the rest is for the ends of open containers */
static struct { PyObject *object; uint32_t number, round; } shared[SLOTS];
static uint32_t memo_count, shared_count, current_round;

static inline void put(int opcode, uint64_t number, int width) {
    *next++ = opcode;
    for (int i = 0; i < width; i++) *next++ = number >> 8 * i;
}

/* The slot that has `object`, or else the free one for it. */
static inline int slot_of(PyObject *object) {
    int slot = (uintptr_t)object * 0x9e3779b97f4a7c15u >> 54;
    while (shared[slot].round == current_round && shared[slot].object != object)
        slot = (slot + 1) % SLOTS;
    return slot;
}

/* An object with one reference can't occur again, so it needs only its number. */
static inline int memoize(PyObject *object) {
    if (Py_REFCNT(object) > 1) {
        int slot = slot_of(object);
        if (shared[slot].round == current_round || ++shared_count > SLOTS / 2) return 0;
        shared[slot].object = object, shared[slot].number = memo_count;
        shared[slot].round = current_round;
    }
    memo_count++;
    *next++ = MEMOIZE;
    return 1;
}

static int write_int(PyObject *object) {
    int overflow, width = 5;
    long long number = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (number >= 0 && number < 256) put(BININT1, number, 1);
    else if (number >= 0 && number < 65536) put(BININT2, number, 2);
    else if (number == (int32_t)number) put(BININT, number, 4);
    else {
        while (width < 8 && number >> (8 * width - 1) != number >> 63) width++;
        *next++ = LONG1;
        put(width, number, width);
    }
    return !overflow;
}

static int write_text(PyObject *object, const char *text, Py_ssize_t size, int brief, int full) {
    if (size > output + LONGEST - next) return 0;
    put(size < 256 ? brief : full, size, size < 256 ? 1 : 4);
    memcpy(next, text, size);
    next += size;
    return memoize(object);
}

/* These return 0 if the object is not plain, or too long. They set no exception. */
static int write_object(PyObject *object, int depth) {
    PyTypeObject *type = Py_TYPE(object);
    if (next > output + LONGEST || depth > DEEPEST) return 0;
    if (type == &PyLong_Type) return write_int(object);
    if (type == &PyFloat_Type) {
        uint64_t bits;
        memcpy(&bits, &((PyFloatObject *)object)->ob_fval, 8);
        return put(BINFLOAT, __builtin_bswap64(bits), 8), 1;
    }
    if (object == Py_None || type == &PyBool_Type)
        return put(object == Py_None ? NONE : object == Py_True ? NEWTRUE : NEWFALSE, 0, 0), 1;
    if (Py_REFCNT(object) > 1 && shared[slot_of(object)].round == current_round) {
        uint32_t number = shared[slot_of(object)].number;
        return put(number < 256 ? BINGET : LONG_BINGET, number, number < 256 ? 1 : 4), 1;
    }
    if (type == &PyUnicode_Type) {
        Py_ssize_t size;
        if (PyUnicode_GetLength(object) > LONGEST) return 0;
        const char *text = PyUnicode_AsUTF8AndSize(object, &size);
        if (text == NULL) return PyErr_Clear(), 0;
        return write_text(object, text, size, SHORT_BINUNICODE, BINUNICODE);
    }
    if (type == &PyBytes_Type)
        return write_text(object, PyBytes_AS_STRING(object), Py_SIZE(object), SHORT_BINBYTES, BINBYTES);
    if (type == &PyTuple_Type) {
        Py_ssize_t size = Py_SIZE(object);
        if (size == 0) return put(EMPTY_TUPLE, 0, 0), 1;
        if (size > 3) *next++ = MARK;
        for (Py_ssize_t i = 0; i < size; i++)
            if (!write_object(PyTuple_GET_ITEM(object, i), depth + 1)) return 0;
        *next++ = size > 3 ? TUPLE : TUPLE1 + size - 1;
        return memoize(object);
    }
    if (type == &PyList_Type) {
        Py_ssize_t size = Py_SIZE(object);
        *next++ = EMPTY_LIST;
        if (size > LONGEST / 2 || !memoize(object)) return 0;
        /* The item that needs no MARK. From Python 3.15 on, that is any batch of one. */
        Py_ssize_t alone = (PY_VERSION_HEX < 0x030F0000 ? size : size % BATCH) == 1 ? size - 1 : -1;
        for (Py_ssize_t i = 0; i < size; i++) {
            if (i % BATCH == 0 && i != alone) *next++ = MARK;
            if (!write_object(PyList_GET_ITEM(object, i), depth + 1)) return 0;
            if (i == size - 1 || i % BATCH == BATCH - 1) *next++ = alone == i ? APPEND : APPENDS;
        }
        return 1;
    }
    if (type != &PyDict_Type) return 0;
    Py_ssize_t size = PyDict_GET_SIZE(object), position = 0;
    PyObject *key, *value;
    *next++ = EMPTY_DICT;
    /* The keys of an instance's dictionary belong to its class, and have one reference. */
    if (size >= BATCH || ((PyDictObject *)object)->ma_values || !memoize(object)) return 0;
    if (size > 1) *next++ = MARK;
    while (PyDict_Next(object, &position, &key, &value))
        if (!write_object(key, depth + 1) || !write_object(value, depth + 1)) return 0;
    if (size) *next++ = size > 1 ? SETITEMS : SETITEM;
    return 1;
}

static PyObject *plain_dumps(PyObject *object) {
    if (++current_round == 0) memset(shared, 0, sizeof shared), current_round = 1;
    next = output + HEADER, memo_count = shared_count = 0;
    if (!write_object(object, 0)) Py_RETURN_NONE;
    *next++ = STOP;
    unsigned char *end = next, *start = end - output - HEADER < 4 ? output + HEADER - 2 : output;
    next = start;
    put(PROTO, 5, 1);
    if (start == output) put(FRAME, end - output - HEADER, 8);
    return PyBytes_FromStringAndSize((char *)start, end - start);
}

/* A growing array of references. */
typedef struct { PyObject **items, *first[64]; Py_ssize_t count, room; } Stack;

static inline int push(Stack *stack, PyObject *object) {
    if (object && stack->count == stack->room) {
        PyObject **items = PyMem_New(PyObject *, 4 * stack->room);
        if (items == NULL) Py_CLEAR(object);
        else {
            memcpy(items, stack->items, stack->count * sizeof *items);
            if (stack->items != stack->first) PyMem_Free(stack->items);
            stack->items = items, stack->room *= 4;
        }
    }
    if (object) stack->items[stack->count++] = object;
    return object != NULL;
}

static inline void cut(Stack *stack, Py_ssize_t count) {
    while (stack->count > count) Py_DECREF(stack->items[--stack->count]);
}

/* Moves the items from `first` on into a new tuple, or into the list or dict below them. */
static int collect(Stack *stack, Py_ssize_t first, Py_ssize_t floor, PyTypeObject *type) {
    PyObject **items = stack->items + first;
    Py_ssize_t count = stack->count - first;
    if (first - (type != &PyTuple_Type) < floor) return 0;
    if (type == &PyTuple_Type) {
        PyObject *tuple = PyTuple_New(count);
        if (tuple == NULL) return 0;
        memcpy(((PyTupleObject *)tuple)->ob_item, items, count * sizeof *items);
        stack->count = first;
        return push(stack, tuple);
    }
    if (Py_TYPE(items[-1]) != type || (type == &PyDict_Type && count % 2)) return 0;
    for (Py_ssize_t i = 0; i < count; i += type == &PyDict_Type ? 2 : 1)
        if (type == &PyDict_Type ? PyDict_SetItem(items[-1], items[i], items[i + 1])
                                 : PyList_Append(items[-1], items[i])) return 0;
    return cut(stack, first), 1;
}

/* The length of each opcode's number, plus one. It is 0 for what is left to `pickle`. */
static const char WIDTHS[256] = {
    [PROTO] = 2, [FRAME] = 9, [STOP] = 1, [MARK] = 1, [MEMOIZE] = 1, [BINGET] = 2,
    [LONG_BINGET] = 5, [NONE] = 1, [NEWTRUE] = 1, [NEWFALSE] = 1, [BININT1] = 2, [BININT2] = 3,
    [BININT] = 5, [LONG1] = 2, [BINFLOAT] = 9, [SHORT_BINUNICODE] = 2, [BINUNICODE] = 5,
    [SHORT_BINBYTES] = 2, [BINBYTES] = 5, [EMPTY_TUPLE] = 1, [TUPLE] = 1, [TUPLE1] = 1,
    [TUPLE2] = 1, [TUPLE3] = 1, [EMPTY_LIST] = 1, [APPEND] = 1, [APPENDS] = 1, [EMPTY_DICT] = 1,
    [SETITEM] = 1, [SETITEMS] = 1,
};

static inline uint64_t little_endian(const unsigned char *at, int width) {
    uint64_t number = 0;
    if (width == 8 && PY_LITTLE_ENDIAN) return memcpy(&number, at, 8), number;
    while (width--) number = number << 8 | at[width];
    return number;
}

static PyObject *plain_loads(const unsigned char *at, Py_ssize_t size) {
    const unsigned char *end = at + size;
    Stack stack, memo;
    Py_ssize_t marks[2 * DEEPEST], depth = 0;
    PyObject *result = NULL;
    stack.items = stack.first, memo.items = memo.first;
    stack.count = memo.count = marks[0] = 0, stack.room = memo.room = 64;
    for (int ok = 1; ok && at < end && WIDTHS[*at] && WIDTHS[*at] <= end - at;) {
        int opcode = *at;
        uint64_t number = little_endian(at + 1, WIDTHS[opcode] - 1);
        double real;
        at += WIDTHS[opcode];
        uint64_t left = end - at;
        switch (opcode) {
        case PROTO: ok = number <= 5; break;
        case FRAME: ok = number <= left; break;
        case NONE: ok = push(&stack, Py_NewRef(Py_None)); break;
        case NEWTRUE: case NEWFALSE: ok = push(&stack, PyBool_FromLong(opcode == NEWTRUE)); break;
        case BININT1: case BININT2: case BININT:
            ok = push(&stack, PyLong_FromLong((int32_t)number));
            break;
        case LONG1:
            if (!(ok = number >= 1 && number <= 8 && number <= left)) break;
            int unused = 64 - 8 * number;
            int64_t bits = little_endian(at, number) << unused;
            ok = push(&stack, PyLong_FromLongLong(bits >> unused)), at += number;
            break;
        case BINFLOAT:
            number = __builtin_bswap64(number), memcpy(&real, &number, 8);
            ok = push(&stack, PyFloat_FromDouble(real));
            break;
        case SHORT_BINUNICODE: case BINUNICODE: case SHORT_BINBYTES: case BINBYTES:
            if (!(ok = number <= left)) break;
            ok = push(&stack, opcode == BINBYTES || opcode == SHORT_BINBYTES
                                  ? PyBytes_FromStringAndSize((const char *)at, number)
                                  : PyUnicode_DecodeUTF8((const char *)at, number, NULL));
            at += number;
            break;
        case MEMOIZE:
            ok = stack.count > marks[depth] && push(&memo, Py_NewRef(stack.items[stack.count - 1]));
            break;
        case BINGET: case LONG_BINGET:
            ok = number < (uint64_t)memo.count && push(&stack, Py_NewRef(memo.items[number]));
            break;
        case MARK:
            if ((ok = depth + 1 < 2 * DEEPEST)) marks[++depth] = stack.count;
            break;
        case EMPTY_LIST: ok = push(&stack, PyList_New(0)); break;
        case EMPTY_DICT: ok = push(&stack, PyDict_New()); break;
        case EMPTY_TUPLE: ok = push(&stack, PyTuple_New(0)); break;
        case TUPLE1: case TUPLE2: case TUPLE3:
            ok = collect(&stack, stack.count - (opcode - TUPLE1 + 1), marks[depth], &PyTuple_Type);
            break;
        case APPEND: ok = collect(&stack, stack.count - 1, marks[depth], &PyList_Type); break;
        case SETITEM: ok = collect(&stack, stack.count - 2, marks[depth], &PyDict_Type); break;
        case TUPLE: case APPENDS: case SETITEMS:
            if (!(ok = depth-- > 0)) break;
            ok = collect(&stack, marks[depth + 1], marks[depth],
                         opcode == TUPLE ? &PyTuple_Type
                                         : opcode == APPENDS ? &PyList_Type : &PyDict_Type);
            break;
        case STOP:
            if (depth == 0 && stack.count == 1) result = stack.items[--stack.count];
            ok = 0;
        }
    }
    if (result == NULL) PyErr_Clear(); /* `pickle` meets the same error, and reports it */
    cut(&stack, 0), cut(&memo, 0);
    if (stack.items != stack.first) PyMem_Free(stack.items);
    if (memo.items != memo.first) PyMem_Free(memo.items);
    return result ? result : Py_NewRef(Py_NotImplemented);
}
