/* One call updates every weight. A plan holds the weights and their state; gradients are looked up
 * and checked on each call, before anything is written. */

#include <Python.h>

#include "pool.h"
#include "updates.h"

/* A task is short enough to balance the threads, and a job under PARALLEL_SIZE ends before a worker
 * could wake. */
enum { TASK_SIZE = 128 * BLOCK, PARALLEL_SIZE = 8 * TASK_SIZE };
static const char PLAN[] = "trainmod.optim._kernel.plan";

typedef struct {
    PyObject *name; /* borrowed from Plan.rows */
    Py_ssize_t group;
    Py_buffer arrays[1 + MAX_SLOTS]; /* the weight, then its state; unused ones are zeroed */
    size_t size;
    unsigned char *touched;
} Tensor;

typedef struct {
    Py_ssize_t tensor;
    size_t start;
} Task;

typedef struct {
    PyObject *rows;
    int rule, threads;
    Py_ssize_t count, groups;
    size_t size, task_count;
    Task *tasks;
    Tensor tensors[];
} Plan;

typedef struct {
    const Plan *plan;
    Py_buffer *gradients;
    Coefficients *coefficients;
} Step;

/* Whether `object` is aligned, C-ordered float32 of the shape of `like`. Sets no exception. */
static int acquire(PyObject *object, Py_buffer *view, int flags, const Py_buffer *like) {
    if (PyObject_GetBuffer(object, view, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) {
        PyErr_Clear();
        return 0;
    }
    int fits = view->format && !strcmp(view->format, "f") && (uintptr_t)view->buf % 4 == 0;
    if (fits && like) {
        fits = view->ndim == like->ndim && view->len == like->len;
        for (int axis = 0; fits && axis < view->ndim; axis++)
            fits = view->shape[axis] == like->shape[axis];
    }
    if (!fits) PyBuffer_Release(view);
    return fits;
}

static void free_plan(PyObject *capsule) {
    Plan *plan = PyCapsule_GetPointer(capsule, PLAN);
    for (Tensor *tensor = plan->tensors; tensor < plan->tensors + plan->count; tensor++) {
        for (int k = 0; k <= MAX_SLOTS; k++) PyBuffer_Release(&tensor->arrays[k]);
        PyMem_Free(tensor->touched);
    }
    Py_DECREF(plan->rows);
    PyMem_Free(plan->tasks);
    PyMem_Free(plan);
}

static int fail(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return 0;
}

static size_t tasks_in(const Tensor *tensor) { return (tensor->size + TASK_SIZE - 1) / TASK_SIZE; }

static int add_tensor(Plan *plan, Tensor *tensor, PyObject *row, int fresh) {
    PyObject *arrays;
    if (!PyTuple_Check(row)) return fail("a row is (name, group, arrays)");
    if (!PyArg_ParseTuple(row, "OnO!", &tensor->name, &tensor->group, &PyTuple_Type, &arrays))
        return 0;
    Py_ssize_t slots = PyTuple_Size(arrays) - 1, least = plan->rule == ADAM ? 2 : 0;
    if (slots != least && slots != least + 1) return fail("wrong number of arrays for the rule");
    if (tensor->group < 0 || tensor->group >= plan->groups) return fail("no such group");
    for (Py_ssize_t k = 0; k <= slots; k++)
        if (!acquire(PyTuple_GetItem(arrays, k), &tensor->arrays[k], PyBUF_WRITABLE,
                     k ? &tensor->arrays[0] : NULL))
            return fail("arrays must be writable, C-ordered float32 of one shape");

    tensor->size = tensor->arrays[0].len / sizeof(float);
    plan->size += tensor->size;
    plan->task_count += tasks_in(tensor);
    if (!(tensor->touched = PyMem_Malloc(tensor->size / BLOCK + 1))) return PyErr_NoMemory() != NULL;
    memset(tensor->touched, !fresh, tensor->size / BLOCK + 1);
    return 1;
}

/* Each thread's run has the same share of every tensor. A runtime's threads share out a product's
 * rows in the same way, so a weight and its gradient tend to stay in one core's cache. */
static int order_tasks(Plan *plan) {
    Task *task = plan->tasks = PyMem_Calloc(plan->task_count + 1, sizeof(Task));
    if (!task) return PyErr_NoMemory() != NULL;
    size_t shares = plan->threads;
    for (size_t share = 0; share < shares; share++) {
        for (Py_ssize_t i = 0; i < plan->count; i++) {
            /* What does not divide evenly goes to each share in turn. */
            size_t count = tasks_in(&plan->tensors[i]), turn = i % shares;
            size_t end = (count * (share + 1) + turn) / shares;
            for (size_t k = (count * share + turn) / shares; k < end; k++)
                *task++ = (Task){i, k * TASK_SIZE};
        }
    }
    return 1;
}

static PyObject *make_plan(PyObject *module, PyObject *args) {
    PyObject *rows;
    Py_ssize_t groups;
    int rule, fresh, threads;
    if (!PyArg_ParseTuple(args, "iO!npi", &rule, &PyTuple_Type, &rows, &groups, &fresh, &threads))
        return NULL;
    if (rule != SGD && rule != ADAM) return PyErr_Format(PyExc_ValueError, "no rule %d", rule);
    Py_ssize_t count = PyTuple_Size(rows);
    Plan *plan = PyMem_Calloc(1, sizeof(Plan) + count * sizeof(Tensor));
    if (!plan) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(plan, PLAN, free_plan);
    if (!capsule) {
        PyMem_Free(plan);
        return NULL;
    }
    plan->rows = Py_NewRef(rows);
    plan->rule = rule;
    plan->threads = threads < 1 ? 1 : threads > MAX_THREADS ? MAX_THREADS : threads;
    plan->count = count;
    plan->groups = groups;
    for (Py_ssize_t i = 0; capsule && i < count; i++)
        if (!add_tensor(plan, &plan->tensors[i], PyTuple_GetItem(rows, i), fresh)) Py_CLEAR(capsule);
    if (capsule && !order_tasks(plan)) Py_CLEAR(capsule);
    return capsule;
}

static void run_task(void *context, size_t index) {
    const Step *step = context;
    const Plan *plan = step->plan;
    const Task *task = &plan->tasks[index];
    const Tensor *tensor = &plan->tensors[task->tensor];
    size_t start = task->start;
    size_t n = tensor->size - start < TASK_SIZE ? tensor->size - start : TASK_SIZE;
    float *at[1 + MAX_SLOTS];
    for (int k = 0; k <= MAX_SLOTS; k++)
        at[k] = tensor->arrays[k].buf ? (float *)tensor->arrays[k].buf + start : NULL;
    const float *gradient = (const float *)step->gradients[task->tensor].buf + start;
    const Coefficients *c = &step->coefficients[tensor->group];
    if (plan->rule == SGD) sgd(c->sgd, n, at[0], gradient, at[1]);
    else adam(c->adam, n, at[0], gradient, at[1], at[2], at[3], tensor->touched + start / BLOCK);
}

static int read_coefficients(const Step *step, PyObject *groups) {
    Py_ssize_t width = (step->plan->rule == SGD ? sizeof(Sgd) : sizeof(Adam)) / sizeof(float);
    for (Py_ssize_t group = 0; group < step->plan->groups; group++) {
        PyObject *row = PyList_GetItem(groups, group);
        if (!row || !PyTuple_Check(row) || PyTuple_Size(row) != width)
            return fail("wrong number of coefficients for the rule");
        for (Py_ssize_t k = 0; k < width; k++) {
            PyObject *value = PyTuple_GetItem(row, k);
            if (!PyFloat_Check(value)) return fail("a coefficient must be a float");
            step->coefficients[group].values[k] = (float)PyFloat_AsDouble(value);
        }
    }
    return 1;
}

static int acquire_gradient(PyObject *gradients, const Tensor *tensor, Py_buffer *view) {
    PyObject *gradient = PyObject_GetItem(gradients, tensor->name);
    if (!gradient) {
        if (PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
        return 0;
    }
    int fits = acquire(gradient, view, 0, &tensor->arrays[0]);
    Py_DECREF(gradient);
    return fits;
}

/* Makes a call that is given as a tuple of the function and its arguments. */
static void make_call(PyObject *call) {
    PyObject *function = PyTuple_GetItem(call, 0);
    PyObject *arguments = function ? PyTuple_GetSlice(call, 1, PY_SSIZE_T_MAX) : NULL;
    if (!arguments) return;
    Py_XDECREF(PyObject_CallObject(function, arguments));
    Py_DECREF(arguments);
}

/* update(plan, gradients, coefficients, count). The call `count` follows the update from here, so
 * that no signal's handler can run between the two. */
static PyObject *update(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    if (given != 4 || !PyList_Check(args[2]) || !PyTuple_Check(args[3]))
        return PyErr_Format(PyExc_TypeError, "expected a plan, gradients, coefficients and a call");
    const Plan *plan = PyCapsule_GetPointer(args[0], PLAN);
    if (!plan) return NULL;
    Step step = {plan, PyMem_Calloc(plan->count, sizeof(Py_buffer)),
                 PyMem_Calloc(plan->groups, sizeof(Coefficients))};
    Py_ssize_t held = 0;
    if (!step.gradients || !step.coefficients) PyErr_NoMemory();
    else if (read_coefficients(&step, args[2]))
        while (held < plan->count &&
               acquire_gradient(args[1], &plan->tensors[held], &step.gradients[held]))
            held++;

    int ready = held == plan->count;
    if (ready && plan->size < PARALLEL_SIZE) {
        pool_run(run_task, &step, plan->task_count, 1);
    } else if (ready) {
        Py_BEGIN_ALLOW_THREADS
        pool_run(run_task, &step, plan->task_count, plan->threads);
        Py_END_ALLOW_THREADS
    }
    if (ready) make_call(args[3]);
    while (held) PyBuffer_Release(&step.gradients[--held]);
    PyMem_Free(step.gradients);
    PyMem_Free(step.coefficients);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(ready);
}

static PyMethodDef functions[] = {
    {"plan", make_plan, METH_VARARGS, NULL},
    {"update", (PyCFunction)(void (*)(void))update, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, functions};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }
