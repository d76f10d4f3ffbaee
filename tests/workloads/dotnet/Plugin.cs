public static class Plugin
{
    public static int Name0000(System.Func<int> work) => work() + 1;
}
