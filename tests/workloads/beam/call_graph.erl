%% Prints, as JSON, the call targets and tail-call targets of each function of the given modules.
-module(call_graph).
-export([main/1]).

main(Modules) ->
    Graph = #{format_name({Module, Name, Arity}) => #{calls => get_targets(call, Code), tail_calls => get_targets(tail, Code)}
              || Text <- Modules,
                 {beam_file, Module, _, _, _, Functions} <- [disassemble(list_to_atom(Text))],
                 {function, Name, Arity, _, Code} <- Functions},
    io:put_chars(json:encode(Graph)),
    halt().

disassemble(Module) ->
    case code:get_object_code(Module) of
        {_, Bytes, _} -> beam_disasm:file(Bytes);
        error -> none
    end.

format_name({extfunc, Module, Name, Arity}) -> format_name({Module, Name, Arity});
format_name({Module, Name, Arity}) -> iolist_to_binary(io_lib:format("~s:~s/~b", [Module, Name, Arity])).

get_targets(Kind, Code) -> [Target || Instruction <- Code, Target <- get_target(Kind, Instruction)].

get_target(call, {Op, _, To}) when Op =:= call; Op =:= call_ext -> [format_name(To)];
get_target(tail, {Op, _, To}) when Op =:= call_only; Op =:= call_ext_only -> [format_name(To)];
get_target(tail, {Op, _, To, _}) when Op =:= call_last; Op =:= call_ext_last -> [format_name(To)];
get_target(_, Instruction) when is_tuple(Instruction) ->
    [any || lists:member(element(1, Instruction), [call_fun, call_fun2, apply, apply_last])];
get_target(_, _) -> [].
