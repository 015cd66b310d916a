"""What the team needs of the operating system, as LLVM IR.

`@start_thread` runs `@help` on a thread that nobody waits for, and gives whether it could. `@nap`
lets other threads have the core.
"""

import sys

_NAP_MICROSECONDS = 50

# On an idle machine, Linux leaves a new thread on its parent's core for many milliseconds.
_TO_ANOTHER_CORE = "call void @avoid_own_core(ptr %attributes)"
_AVOIDING = """
declare i32 @sched_getcpu()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @pthread_attr_setaffinity_np(ptr, i64, ptr)

define internal void @avoid_own_core(ptr %attributes) {
%cores = alloca i1024
store i1024 0, ptr %cores
call i32 @sched_getaffinity(i32 0, i64 128, ptr %cores)
%own = call i32 @sched_getcpu()
%known = and i32 %own, 1023
%byte = lshr i32 %known, 3
%place = and i32 %known, 7
%bit = shl i32 1, %place
%narrow = trunc i32 %bit to i8
%mask = xor i8 %narrow, -1
%byte.at = getelementptr i8, ptr %cores, i32 %byte
atomicrmw and ptr %byte.at, i8 %mask monotonic
%others = load i1024, ptr %cores
%exist = icmp ne i1024 %others, 0
br i1 %exist, label %restrict, label %end
restrict:
call i32 @pthread_attr_setaffinity_np(ptr %attributes, i64 128, ptr %cores)
br label %end
end: ret void
}
"""

_POSIX = f"""
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(ptr)
declare i32 @usleep(i32)

define internal i1 @start_thread(ptr %shared) {{
%attributes = alloca [32 x i64]
%handle = alloca ptr
call i32 @pthread_attr_init(ptr %attributes)
{_TO_ANOTHER_CORE if sys.platform == "linux" else ""}
%error = call i32 @pthread_create(ptr %handle, ptr %attributes, ptr @help, ptr %shared)
call i32 @pthread_attr_destroy(ptr %attributes)
%started = icmp eq i32 %error, 0
br i1 %started, label %detach, label %end
detach:
%thread = load ptr, ptr %handle
call i32 @pthread_detach(ptr %thread)
br label %end
end: ret i1 %started
}}

define internal void @nap() {{
call i32 @usleep(i32 {_NAP_MICROSECONDS})
ret void
}}
"""

# The shortest sleep there can take 16 ms, so a nap only yields.
_WINDOWS = """
declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare i32 @CloseHandle(ptr)
declare i32 @SwitchToThread()

define internal i1 @start_thread(ptr %shared) {
%thread = call ptr @CreateThread(ptr null, i64 0, ptr @help, ptr %shared, i32 0, ptr null)
%started = icmp ne ptr %thread, null
br i1 %started, label %detach, label %end
detach:
call i32 @CloseHandle(ptr %thread)
br label %end
end: ret i1 %started
}

define internal void @nap() {
call i32 @SwitchToThread()
ret void
}
"""

MODULE = {"linux": _POSIX + _AVOIDING, "win32": _WINDOWS}.get(sys.platform, _POSIX)
