/* Shared by the hand-written sources and the functions that build.py generates. */
#include <stdint.h>

typedef uint64_t word;

/* Every aclnn and HCCL argument that we read is an integer or a pointer, so one wide signature fits all.
   A double travels in a register of its own, and is passed on as the last word. A float is its low half. */
#define EIGHT(p) p##0, p##1, p##2, p##3, p##4, p##5, p##6, p##7
#define MANY(p) EIGHT(p##a), EIGHT(p##b), EIGHT(p##c), EIGHT(p##d), EIGHT(p##e), EIGHT(p##f)
#define IN_PYTHON(name)                                            \
    int name(MANY(word w), double number) {                        \
        union { word bits; double number; } last = {0};            \
        last.number = number;                                      \
        word words[] = {MANY(w), last.bits};                       \
        return standin_call(#name, words);                         \
    }
#define HARMLESS(name) word name(void) { return 0; }
#define MISSING(name) int name(void) { return standin_missing(#name); }

int standin_call(const char *name, const word *words);
int standin_missing(const char *name);
int standin_open_card(int device);
void standin_set_error(const char *text);
