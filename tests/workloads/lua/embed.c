// Usage: embed SCRIPT ARGUMENT. Runs the script without a protected call, and provides
// call_native(), which calls its argument.
#include <lauxlib.h>
#include <lualib.h>

__attribute__((noinline)) static int native_inner(lua_State *state)
{
	lua_call(state, 0, 0);
	return lua_gettop(state) != 0;
}

static int native_outer(lua_State *state)
{
	lua_settop(state, 1);
	return native_inner(state) * 2;
}

int main(int argc, char **argv)
{
	lua_State *state = luaL_newstate();
	luaL_openlibs(state);
	lua_register(state, "call_native", native_outer);
	lua_newtable(state);
	lua_pushstring(state, argv[2]);
	lua_rawseti(state, -2, 1);
	lua_setglobal(state, "arg");
	if (luaL_loadfile(state, argv[1]))
		return 1;
	lua_call(state, 0, 0);
	return 0;
}
