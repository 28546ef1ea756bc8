/* Lets the functions between BEGIN_TARGET and END_TARGET use the instructions that TARGET names. */
#define PRAGMA(text) _Pragma(#text)
#define EXPANDED_PRAGMA(text) PRAGMA(text)
#if defined(TARGET) && defined(__clang__)
#define BEGIN_TARGET \
    EXPANDED_PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#elif defined(TARGET)
#define BEGIN_TARGET EXPANDED_PRAGMA(GCC target(TARGET))
#define END_TARGET
#else
#define BEGIN_TARGET
#define END_TARGET
#endif
