"""Pieces of LLVM IR, for the few functions that are written by hand."""


def item(name: str, type: str, base: str, index: str) -> str:
    """Defines `%name.at`, the address of an array's element, and `%name`, its value."""
    return (
        f"%{name}.at = getelementptr {type}, ptr %{base}, i64 {index}\n"
        f"%{name} = load {type}, ptr %{name}.at"
    )


def loop(name: str, end: str, body: str) -> str:
    """Repeats `body` with `%name` going from 0 to below `end`."""
    return f"""
br label %{name}.before
{name}.before: br label %{name}.test
{name}.test:
%{name} = phi i64 [0, %{name}.before], [%{name}.next, %{name}.bottom]
%{name}.more = icmp slt i64 %{name}, {end}
br i1 %{name}.more, label %{name}.body, label %{name}.after
{name}.body: {body}
br label %{name}.bottom
{name}.bottom: %{name}.next = add i64 %{name}, 1
br label %{name}.test
{name}.after:"""
